#!/usr/bin/env bash
# The ACE paper's two fine-tunes, and ELF from nothing. Copy the line you want.
# For several GPUs: RUN="torchrun --nproc_per_node=8" bash runs/ace_train.sh
# Cost in H100-hours: 0.05 for each fine-tune and 38 for ELF-B, at the measured speed. ELF-M and
# ELF-L take about 100 and 140, which are estimates from their sizes.
set -euo pipefail
train() { ${RUN:-python} train.py --preset=paper --loss=flow "$@"; }

# Table 3 and Appendix E: the anti-attractor fine-tune, and its control without the penalty
TUNE="--init_from=embedded-language-flows/ELF-B-owt-torch --max_docs=200000 --max_steps=128
      --lr=1e-4 --muon_lr=0 --beta2=0.95 --warmup_steps=50 --ema_decay=0.999 --ema_warmup=False"
train $TUNE --attractor_weight=7 --out_dir=out/anti-attractor
train $TUNE --out_dir=out/continue-train

# ELF-B, M and L on t5-small's latents: five, four and three epochs of OpenWebText
train --size=B --out_dir=out/elf-b
train --size=M --out_dir=out/elf-m
train --size=L --out_dir=out/elf-l
