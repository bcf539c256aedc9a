#!/bin/sh
set -eu
[ -e fed/federation.toml ] || ucda federation init fed --address coordinator:8443
for mailbox in ../mail/*; do
  cp fed/invitation.toml "$mailbox"
done
exec ucda federation up fed
