#!/usr/bin/env bash
# ACE on real prose, and how demo-kjv is made. It takes two hours on one core. See docs/results.md.
set -euo pipefail
python train.py --preset=tiny --loss=flow --encoder=t5 --data=assets/kjv.jsonl --vocab_size=2000 \
  --width=128 --channels=32 --length=128 --muon_lr=0.01 --lr=2e-3 --lr_decay=0.3 --max_steps=15000 \
  --compile --out_dir=out/kjv
FLAGS="--ckpt=out/kjv --direction_samples=1000 --precision=bf16"
python probe.py controls $FLAGS --num_samples=400 --churn=3 --seed=1 --metrics=nonwords \
  --scorer=distilbert/distilgpt2 --out_dir=out/kjv
python export.py $FLAGS --out=out/kjv/demo-kjv.pt
