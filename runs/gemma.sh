#!/usr/bin/env bash
# DiffusionGemma's recipe against both papers. It takes about 100 minutes on one core.
# See docs/results.md. Rerun it to go on.
set -euo pipefail
D=out/gemma FORK=--fork=examples/diffusion_gemma.py
train() { [ -e "$D/$1/ckpt.pt" ] || python train.py $FORK --preset=tiny --out_dir="$D/$1" "${@:2}"; }

# 1. Does a discrete self-conditioned model repeat itself, and does ACE cure it?
train fables --loss=gemma --data=fables --vocab_size=512 --length=104 --pack=False \
  --max_steps=3000 --eval_every=3000 --eval_size=64
python probe.py controls $FORK --ckpt=$D/fables --num_samples=200 --scorer=none --out_dir=$D

# 2. Is CTR-Reg better than plain cross-entropy? Each run has the same steps, from the same weights.
START=--init_from=distilbert/distilroberta-base
train ctr-reg $START --ctr_lambda=0.02
train cross-entropy $START --loss=gemma --self_conditioning=False
train self-conditioned $START --loss=gemma
python probe.py corruption $FORK --ckpt=$D/ctr-reg,$D/cross-entropy,$D/self-conditioned \
  --sweep=0.2 --eval_size=128 --out_dir=$D

# Each model's own sampler, from hot to cold, at 32 passes.
TEXTS=()
draw() { # a model, a name for the setting, and its flags
  TEXTS+=("$D/$1/$2.jsonl")
  [ -e "$D/$1/$2.jsonl" ] || python sample.py $FORK --ckpt="$D/$1" --num_samples=32 --steps=32 \
    --out="$D/$1/$2.jsonl" "${@:3}" > /dev/null
}
draw ctr-reg greedy-2-hot --greedy_steps=2 --temperature=1.3
for greedy in 0 1 2 8; do draw ctr-reg greedy-$greedy --greedy_steps=$greedy; done
draw ctr-reg greedy-8-cold --greedy_steps=8 --temperature=0.7
for model in cross-entropy self-conditioned; do
  draw $model 1.6-to-1.4 --t_max=1.6 --t_min=1.4
  draw $model 1.2-to-1.0 --t_max=1.2 --t_min=1.0
  draw $model 1.0-to-0.8 --t_max=1.0 --t_min=0.8
  draw $model 0.8-to-0.4
  draw $model 0.5-to-0.2 --t_max=0.5 --t_min=0.2
done
python probe.py score --texts="$(IFS=,; echo "${TEXTS[*]}")" --scorer=distilbert/distilgpt2 --out_dir=$D
