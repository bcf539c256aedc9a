#!/bin/sh
# Installs the programs that the tests need and this machine lacks.
set -eu
PATH="$PATH:/usr/sbin"
packages=
command -v nginx >/dev/null || packages="$packages nginx"
command -v chromium >/dev/null || packages="$packages chromium fonts-dejavu-core"
command -v ip >/dev/null || packages="$packages iproute2"
[ -n "$packages" ] || exit 0
if ! command -v apt-get >/dev/null; then
  echo "The tests need these packages, as Debian names them:$packages. Install them, and run this again." >&2
  exit 1
fi
sudo=$([ "$(id -u)" = 0 ] || echo sudo)
echo "Installing$packages."
$sudo apt-get update -qq
# shellcheck disable=SC2086
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $packages
