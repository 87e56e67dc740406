#!/usr/bin/env bash
# Uniform-state, masked and autoregressive models at the tiny preset's budget, in one table.
# See docs/families.md. Flags go to train.py. Rerun it to go on.
set -euo pipefail
FLAGS=("$@") D=out/families
train() {
  local resume=False
  [ -e "$D/$1/ckpt.pt" ] && resume=True
  python train.py --preset=tiny --eval_every=300 --out_dir="$D/$1" --resume=$resume "${@:2}" "${FLAGS[@]}"
}
train uniform
train uniform-ctr --ctr_lambda=0.02
train masked --loss=masked
train ar --loss=ar
python probe.py compare --ckpt=$D/uniform,$D/uniform-ctr,$D/masked,$D/ar --num_samples=128 \
  --scorer=distilbert/distilgpt2 --out_dir=$D
