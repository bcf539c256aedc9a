#!/usr/bin/env bash
# The UCDA paper's Table I: three sources, adapted to Cityscapes. See docs/paper-setting.md.
# Usage: run.sh DATA OUT [deeplabv2-resnet101|segformer-b5] [SETTINGS_DIRECTORY]
set -euo pipefail
data=$1 out=$2 model=${3:-deeplabv2-resnet101} settings=${4:-$(dirname "$0")}

train() {
  [ -f "$out/$1/source.toml" ] ||
    ucda train --images "$data/$2" --labels "$data/$3" --encoding "$1" --classes cityscapes19 \
      --model "$model" --config "$settings/train.toml" --out "$out/$1"
}
train gta5 gta5/images gta5/labels
train synscapes synscapes/img/rgb synscapes/img/class
train bdd100k bdd100k/images/10k/train bdd100k/labels/sem_seg/masks/train
sources=("$out"/{gta5,synscapes,bdd100k}/source.toml)

ucda adapt --images "$data/cityscapes/leftImg8bit/train" --classes cityscapes19 "${sources[@]/#/--source=}" \
  --student "$model" --config "$settings/adapt.toml" --out "$out/run"
ucda evaluate "${sources[@]}" "$out/run" --images "$data/cityscapes/leftImg8bit/val" \
  --labels "$data/cityscapes/gtFine/val" --encoding cityscapes --classes cityscapes19
