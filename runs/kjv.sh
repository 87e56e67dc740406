#!/usr/bin/env bash
# ACE on real prose. $1 is a .jsonl of chapters of the King James Bible: Genesis to Joshua,
# 1 Chronicles and Ezekiel. Training takes over an hour on one core.
set -euo pipefail
python train.py --preset=tiny --loss=flow --encoder=t5 --data="$1" --vocab_size=2000 --width=128 \
  --length=128 --muon_lr=0.01 --lr=2e-3 --lr_decay=0.3 --max_steps=15000 --compile --out_dir=out/kjv
python probe.py controls --ckpt=out/kjv --num_samples=400 --churn=3 --metrics=nonwords \
  --scorer=distilbert/distilgpt2 --precision=bf16 --out_dir=out/kjv
