#!/usr/bin/env bash
# How the shipped checkpoints are made. It writes under out/demos; copy the .pt files to assets/.
set -euo pipefail
D=out/demos
train() { python train.py --preset=tiny --out_dir="$D/$1" "${@:2}"; }
share() { python export.py --ckpt="$D/$1" --out="$D/$1.pt" "${@:2}"; }

# The demos' recipe, where it is not the tiny preset's
DIT="--depth=4 --batch_size=32 --muon_lr=0.02 --warmup_steps=100 --lr_decay=0 --weight_decay=0
  --beta2=0.999 --embedding_lr=1 --time_bell=0 --clean_stride=1 --open_init=False
  --unigram_init=False --table_init=False --precision=float32"

train demo-tales $DIT --max_steps=5000 --compile
train demo-tales-ctr $DIT --max_steps=5000 --ctr_lambda=0.02 --compile
train demo-fables --loss=flow --encoder=t5 --data=fables --vocab_size=320 --compile # a toy language
for name in demo-tales demo-tales-ctr demo-fables; do share $name; done
