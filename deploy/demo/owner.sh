#!/bin/sh
set -eu
name=$1
if [ ! -e "demo/sources/$name.toml" ]; then
  rm -rf demo
  ucda demo --party "$name" --out demo
fi
ucda node init node --invitation "../mail/$name/invitation.toml" --source "demo/sources/$name.toml"
install -m 644 node/owner.pub "../mail/$name/.owner.pub"
mv "../mail/$name/.owner.pub" "../mail/$name/owner.pub"
exec ucda node run node --app clients.source
