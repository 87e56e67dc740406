#!/usr/bin/env bash
# The CTR-Reg paper at a laptop's scale: nine short runs, then every probe. See docs/results.md.
# Flags go to every command; --precision=bf16 is faster on a CPU that has it. Rerun it to go on.
set -euo pipefail
FLAGS=("$@")
train() {
  local resume=False
  [ -e "out/grid/$1/ckpt.pt" ] && resume=True
  python train.py --preset=tiny --max_steps=1000 --eval_every=1000 --out_dir="out/grid/$1" \
    --fit_vocab=False --vocab_size=2048 --resume=$resume "${@:2}" "${FLAGS[@]}"
}
train nelbo --loss=nelbo
train nelbo-ctr --loss=nelbo --ctr_lambda=0.02
train duo --loss=duo --curriculum
train duo-ctr --loss=duo --curriculum --ctr_lambda=0.02
train sedd --loss=sedd
train sedd-ctr --loss=sedd --ctr_lambda=0.02
train duo-ctr0.005 --loss=duo --curriculum --ctr_lambda=0.005
train duo-ctr0.1 --loss=duo --curriculum --ctr_lambda=0.1
train sedd-ctr0.5 --loss=sedd --ctr_lambda=0.5

ALL=$(echo out/grid/{{nelbo,duo,sedd}{,-ctr},duo-ctr{0.005,0.1},sedd-ctr0.5} | tr ' ' ,)
probe() {
  python probe.py "$1" --ckpt="$ALL" --out_dir=out/grid --num_samples=64 \
    --scorer=distilbert/distilgpt2 "${@:2}" "${FLAGS[@]}"
}
probe transitions
probe curves
probe corruption --keep_bonus=2
probe nelbo
probe churn --keep_bonus=2
probe frontier --keep_bonus=2 --sweep=0,1,3,20
probe budgets --sweep=16,64,256 --ckpt=out/grid/duo,out/grid/duo-ctr
probe mauve --sweep=0,3,9
