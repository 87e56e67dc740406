#!/usr/bin/env bash
# Every experiment of the ACE paper on demo-fables, a flow for a toy language. See docs/results.md.
# Flags go to every command; --precision=bf16 is faster on a CPU that has it. Rerun it to go on.
set -euo pipefail
FLAGS=("$@")
probe() { python probe.py "$1" --out_dir=out/flow "${@:2}" "${FLAGS[@]}"; }
SCORED=--scorer=distilbert/distilgpt2

probe controls --num_samples=400 --scorer=none
probe encoder
for name in steer reward window strength; do probe $name --num_samples=100 $SCORED; done
probe nonwords --num_samples=400
for name in drift basin anatomy; do probe $name --num_samples=64; done
probe spectrum --num_samples=32
for weight in 0 7; do # the anti-attractor fine-tune, and its control
  [ -e out/flow/weight$weight/ckpt.pt ] && start=--resume || start=--init_from=demo-fables
  python train.py $start --attractor_weight=$weight --max_steps=128 --lr=1e-4 --muon_lr=0 \
    --out_dir=out/flow/weight$weight "${FLAGS[@]}"
done
probe window --ckpt=out/flow/weight0,out/flow/weight7 --sweep=0 --num_samples=100 --scorer=none \
  --out_dir=out/flow/tuned
probe directions --num_samples=64 --scorer=none
for name in clean transfer; do probe $name --num_samples=32 --scorer=none; done
probe search --num_samples=60 --scorer=none
