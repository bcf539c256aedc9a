#!/bin/sh
set -eu
if [ ! -e demo/settings.toml ]; then
  rm -rf demo
  ucda demo --party coordinator --out demo
fi
for mailbox in ../mail/*; do
  until [ -e "$mailbox/owner.pub" ]; do sleep 1; done
  ucda federation add fed "${mailbox##*/}" "$mailbox/owner.pub"
done
ucda adapt --out run --images demo/target --classes demo/classes.toml --config demo/settings.toml \
  --federation fed --share-images --no-blur  # generated scenes show nobody
cp -r run/model ../shipped/
ucda evaluate run --images demo/test/images --labels demo/test/labels \
  --encoding demo/classes.toml --classes demo/classes.toml
