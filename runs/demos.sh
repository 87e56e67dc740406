#!/usr/bin/env bash
# How the shipped checkpoints are made. It writes under out/demos; copy the .pt files to assets/.
# On a CPU without native bf16, empty BF16.
set -euo pipefail
D=out/demos BF16="--precision=bf16 --compile"
train() { python train.py --preset=tiny --out_dir="$D/$1" "${@:2}"; }
share() { python export.py --ckpt="$D/$1" --out="$D/$1.pt" "${@:2}"; }

train demo-tales --max_steps=5000 --compile
train demo-tales-ctr --max_steps=5000 --ctr_lambda=0.02 --compile
train demo-fables --loss=flow --encoder=t5 --data=fables --vocab_size=320 $BF16 # a toy language
for name in demo-tales demo-tales-ctr demo-fables; do share $name; done

# The smaller demos, on GPT-2's first tokens
SLICE="--fit_vocab=False --vocab_size=2048"
train demo-duo $SLICE --max_steps=2000
train demo-duo-ctr $SLICE --max_steps=2000 --ctr_lambda=0.02
train demo-flow $SLICE --vocab_size=8192 --max_steps=6000 --loss=flow $BF16
for name in demo-duo demo-duo-ctr demo-flow; do share $name --precision=bf16; done
