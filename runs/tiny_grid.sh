#!/usr/bin/env bash
# The CTR-Reg paper at a laptop's scale: nine short runs on each of three seeds, then every probe.
# See docs/results.md. Flags go to train.py. Rerun it to go on.
set -euo pipefail
FLAGS=("$@")
train() {
  local resume=False
  [ -e "$D/$1/ckpt.pt" ] && resume=True
  python train.py --preset=tiny --eval_every=100000 --out_dir="$D/$1" --seed=$seed \
    --fit_vocab=False --vocab_size=2048 --resume=$resume "${@:2}" "${FLAGS[@]}"
}
probe() { python probe.py "$1" --ckpt="$ALL" --out_dir="$D" "${@:2}"; }

for seed in ${SEEDS:-2 1 0}; do
  D=out/grid/$seed
  train nelbo --loss=nelbo
  train nelbo-ctr --loss=nelbo --ctr_lambda=0.02
  train duo --loss=duo --curriculum
  train duo-ctr --loss=duo --curriculum --ctr_lambda=0.02
  train sedd --loss=sedd
  train sedd-ctr --loss=sedd --ctr_lambda=0.02
  train duo-ctr0.005 --loss=duo --curriculum --ctr_lambda=0.005
  train duo-ctr0.1 --loss=duo --curriculum --ctr_lambda=0.1
  train sedd-ctr0.5 --loss=sedd --ctr_lambda=0.5
  ALL=$(echo $D/{{nelbo,duo,sedd}{,-ctr},duo-ctr{0.005,0.1},sedd-ctr0.5} | tr ' ' ,)
  probe corruption --sweep=0.2
  probe churn --num_samples=32
done

# The other probes, on the last seed's DUO
ALL=$D/duo,$D/duo-ctr SCORED="--num_samples=64 --scorer=distilbert/distilgpt2"
probe curves
probe nelbo
probe frontier $SCORED --sweep=0,3,20
probe budgets $SCORED --sweep=16,256
probe mauve $SCORED --sweep=0,9

# SEDD, ten times as long
D=out/grid/long ALL=out/grid/long/sedd,out/grid/long/sedd-ctr
train sedd --loss=sedd --max_steps=12000
train sedd-ctr --loss=sedd --max_steps=12000 --ctr_lambda=0.02
probe corruption
probe churn --num_samples=32
