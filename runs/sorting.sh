#!/usr/bin/env bash
# Teach each token family to sort eight digits, and score it on questions that it never saw.
# Each run takes under a minute on one core. Flags go to train.py. See docs/pairs.md.
set -euo pipefail
FLAGS=("$@") D=out/sorting
mkdir -p $D

python - <<'PY'
import json, random
chance = random.Random(0)
questions = [f"{number:08}" for number in chance.sample(range(10**8), 21_000)]
answers = ["".join(sorted(question)) for question in questions]
shuffled = chance.sample(answers[1000:], 20_000)  # the control: each answer is another question's
tables = {
    "test": zip(questions[:1000], answers[:1000]),
    "train": zip(questions[1000:], answers[1000:]),
    "shuffled": zip(questions[1000:], shuffled),
}
for name, pairs in tables.items():
    with open(f"out/sorting/{name}.jsonl", "w") as file:
        for question, answer in pairs:
            print(json.dumps({"question": question, "answer": answer}), file=file)
PY

train() { # a name, and then more flags
  [ -e "$D/$1/ckpt.pt" ] || python train.py --preset=tiny --data="$D/${DATA:-train}.jsonl" \
    --source_column=question --text_column=answer --tokenizer=chars --length=19 \
    --width=64 --batch_size=32 --max_steps=1000 --eval_every=1000 --out_dir="$D/$1" "${@:2}" "${FLAGS[@]}"
}
train ar --loss=ar
train masked --loss=masked
train uniform
train uniform-ctr --ctr_lambda=0.02
DATA=shuffled train shuffled --ctr_lambda=0.02

ALL=$D/ar,$D/masked,$D/uniform,$D/uniform-ctr
python probe.py task --ckpt=$ALL,$D/shuffled --sources=$D/test.jsonl --batch_size=100 --out_dir=$D
python probe.py budgets --ckpt=$ALL --sources=$D/test.jsonl --batch_size=100 --out_dir=$D
