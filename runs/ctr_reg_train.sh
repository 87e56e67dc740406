#!/usr/bin/env bash
# The eight training runs of the CTR-Reg paper: 169M parameters, 20B tokens of OpenWebText each.
# Copy the line you want. For several GPUs: RUN="torchrun --nproc_per_node=8" bash runs/ctr_reg_train.sh
# Cost: about 124 H100-hours in all, at the measured 16 for each run, or 14 for SEDD's.
set -euo pipefail
train() { ${RUN:-python} train.py --preset=paper "$@"; }

# DUO, with its Gaussian curriculum for the first half
train --loss=duo --out_dir=out/duo
train --loss=duo --ctr_lambda=0.02 --out_dir=out/duo-ctr
# UDLM: the plain NELBO
train --loss=nelbo --out_dir=out/nelbo
train --loss=nelbo --ctr_lambda=0.02 --out_dir=out/nelbo-ctr
# SEDD: score entropy, on the geometric schedule
train --loss=sedd --out_dir=out/sedd
train --loss=sedd --ctr_lambda=0.02 --out_dir=out/sedd-ctr
# The lambda ablation (Table 1)
train --loss=duo --ctr_lambda=0.1 --out_dir=out/duo-ctr0.1
train --loss=nelbo --ctr_lambda=0.1 --out_dir=out/nelbo-ctr0.1
