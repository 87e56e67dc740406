#!/usr/bin/env bash
# How the shipped checkpoints are made. It writes under out/demos; copy the .pt files to assets/.
set -euo pipefail
D=out/demos
train() { python train.py --preset=tiny --out_dir="$D/$1" "${@:2}"; }
share() { python export.py --ckpt="$D/$1" --out="$D/$1.pt" "${@:2}"; }

# The demos' recipe, where it is not the tiny preset's
DIT="--depth=4 --batch_size=32 --muon_lr=0.02 --warmup_steps=100 --lr_decay=0 --weight_decay=0
  --beta2=0.999 --embedding_lr=1 --time_bell=0 --clean_stride=1 --open_init=False
  --unigram_init=False --table_init=False --precision=float32"

train demo-tales $DIT --max_steps=5000 --compile
train demo-tales-ctr $DIT --max_steps=5000 --ctr_lambda=0.02 --compile
train demo-fables --loss=flow --encoder=t5 --data=fables --vocab_size=320 --compile # a toy language
for name in demo-tales demo-tales-ctr demo-fables; do share $name; done

# demo-novels and demo-novels-ctr take 6.4 minutes each on an H100. Their text is the 154 books of
# the University of Birmingham's CLiC corpora: CLIC is a clone of birmingham-ccr/corpora at ae1e53d.
# The shipped pair had these books, but perhaps in another order, so a rerun will differ a little.
[ -n "${CLIC:-}" ] || exit 0
python - "$CLIC" > $D/novels.jsonl <<'PY'
import json, re, sys
from pathlib import Path
plain_quotes = str.maketrans("‘’“”", "''\"\"")
for book in sorted(Path(sys.argv[1]).glob("*/*.txt")):
    paragraphs = re.split(r"\n\s*\n", book.read_text("utf-8").translate(plain_quotes).strip())
    print(json.dumps({"text": "\n".join(" ".join(lines.split()) for lines in paragraphs)}))
PY
train demo-novels --preset=small --data=$D/novels.jsonl
train demo-novels-ctr --preset=small --data=$D/novels.jsonl --ctr_lambda=0.02
for name in demo-novels demo-novels-ctr; do
  # The books do not ship, so the probes are pointed at Andersen's tales, which are not among them.
  python train.py --resume --out_dir=$D/$name --val_data=andersen
  share $name
done
