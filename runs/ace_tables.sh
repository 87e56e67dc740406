#!/usr/bin/env bash
# The tables and figures of the ACE paper, on the released ELF-B, M and L.
# docs/differences.md lists where Tables 3, 5 and 8 depart from the paper.
# Cost: about 20 H100-hours for ELF, most of it in `clean`, and about 70 more for Plaid. Both are
# estimates from ELF-B's measured sampling step, scaled by the models' sizes.
set -euo pipefail
B=embedded-language-flows/ELF-B-owt-torch
ALL=$B,embedded-language-flows/ELF-M-owt-torch,embedded-language-flows/ELF-L-owt-torch
# The defaults at this size are the paper's: 1,000 samples, beside XSum's validation articles.
probe() { python probe.py "$@"; }

# The paper steers all three sizes with ELF-B's direction.
[ -e out/elf-b.pt ] || python export.py --ckpt=$B --out=out/elf-b.pt
SHARED=--direction=out/elf-b.pt

probe steer --ckpt=$ALL $SHARED --metrics=cola --words=512   # Table 1
probe strength --ckpt=$B                                     # Table 2
probe clean --ckpt=$ALL $SHARED                              # Tables 4, 15; Figure 6
probe directions --ckpt=$B                                   # Tables 5, 9
probe transfer --ckpt=$ALL --num_samples=500                 # Table 7; Figure 4
probe anatomy --ckpt=$B --direction_samples=1000             # Tables 8, 12
probe spectrum --ckpt=$B --num_samples=100 --churn=1.5       # Table 10; Figure 2
probe search --ckpt=$B --num_samples=600                     # Table 11, one seed
probe nonwords --ckpt=$ALL                                   # Table 13
probe window --ckpt=$ALL $SHARED --words=512                 # Table 14; Figure 5
probe reward --ckpt=$B                                       # Table 16
probe drift --ckpt=$B                                        # Table 17; Figure 3

# Table 3, after the first two runs of ace_train.sh: the rows at ace_lambda 0
probe window --sweep=0 --ckpt=$B,out/continue-train,out/anti-attractor --out_dir=out/probes/tuned

probe basin --ckpt=$B --num_samples=200                      # Figure 1

# Table 6. PLAID is its unpacked release, with misc/owt2_tokenizer.json from its repository beside
# the weights. A dose is in each model's own units, so look at the window first.
for ckpt in Continuous-Rivals-Discrete/langflow-owt "${PLAID:-plaid1b_weights}"; do
  probe window --ckpt="$ckpt" --sweep=0,0.1,0.5,2,8 --out_dir="out/probes/$(basename "$ckpt")"
  probe steer --ckpt="$ckpt" --out_dir="out/probes/$(basename "$ckpt")"
done

# Table 13, lower block. DE_EN is a table of WMT14's held-out pairs, in the columns de and en.
probe task --ckpt=embedded-language-flows/ELF-B-xsum-torch --num_samples=1000 \
  --sources=xsum --source_column=document --text_column=summary --out_dir=out/probes/xsum
probe task --ckpt=embedded-language-flows/ELF-B-de-en-torch --num_samples=1000 \
  --sources="${DE_EN:-de-en.jsonl}" --source_column=de --text_column=en --out_dir=out/probes/de-en
