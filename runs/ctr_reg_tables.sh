#!/usr/bin/env bash
# Every table and figure of the CTR-Reg paper, from the runs of ctr_reg_train.sh.
# Cost: about 60 H100-hours. That is an estimate: some 120 million sampling steps of one row, at the
# measured speeds in docs/performance.md, and 10 to 15 hours of scoring.
set -euo pipefail
MAIN=out/duo,out/duo-ctr,out/nelbo,out/nelbo-ctr,out/sedd,out/sedd-ctr
LAMBDAS=out/duo,out/duo-ctr,out/duo-ctr0.1,out/nelbo,out/nelbo-ctr,out/nelbo-ctr0.1
CORPORA=openwebtext,lm1b,agnews,arxiv,pubmed,wikitext
probe() {
  case $1 in corruption | nelbo) local size=--eval_size=1000000 ;; *) local size=--num_samples=1024 ;; esac
  python probe.py "$1" $size "${@:2}"
}

python probe.py transitions                               # Table 2

# A difference is from the first checkpoint, so each loss is compared with its own baseline. The
# paper's gain in clean accuracy is grand_clean_acc_diff, and its change in perplexity is
# nelbo_ppl_diff, or mean_ppl_diff, over the baseline's figure.
for loss in duo nelbo sedd; do
  PAIR="--ckpt=out/$loss,out/$loss-ctr --data=$CORPORA --out_dir=out/probes/$loss"
  probe corruption $PAIR                                  # Figure 1; Tables 9, 12 to 16
  probe nelbo $PAIR                                       # Figures 5, 8; Tables 3 to 6
done
probe churn --ckpt=$MAIN --steps=500 --num_samples=512    # Figure 2
probe mauve --ckpt=$MAIN --steps=500 --num_samples=5000   # Figure 3; Table 17
probe frontier --ckpt=$MAIN                               # Figure 4; Table 10

# Figure 7 and Table 11. What they call standard sampling has one greedy step for DUO.
probe budgets --ckpt=$MAIN
probe budgets --ckpt=$MAIN --greedy_steps=0 --out_dir=out/probes/ancestral
probe budgets --ckpt=out/duo,out/duo-ctr --greedy_steps=1 --out_dir=out/probes/duo-standard

# The lambda ablation: Tables 1, 20, 21; Figure 6 and Table 19
for loss in duo nelbo; do
  probe corruption --ckpt=out/$loss,out/$loss-ctr,out/$loss-ctr0.1 --data=$CORPORA \
    --out_dir=out/probes/lambda/$loss
done
probe frontier --ckpt=$LAMBDAS --out_dir=out/probes/lambda

# The released DUO, trained on 524B tokens: Tables 7, 18; Table 8
probe corruption --ckpt=s-sahoo/duo --data=$CORPORA --out_dir=out/probes/released
probe frontier --ckpt=s-sahoo/duo --steps=512 --out_dir=out/probes/released
