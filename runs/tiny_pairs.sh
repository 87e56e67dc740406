#!/usr/bin/env bash
# A conditional flow at a laptop's scale: reading numbers aloud, tested on numbers never seen.
# Flags go to train.py. See docs/other_flows.md.
set -euo pipefail
mkdir -p out/numbers
python - <<'PY'
import json, random
small = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen"
small = f"{small} fifteen sixteen seventeen eighteen nineteen".split()
tens = "twenty thirty forty fifty sixty seventy eighty ninety".split()
def words(n):
    for size, name in (1000, "thousand"), (100, "hundred"):
        if n >= size:
            return [*words(n // size), name, *words(n % size)]
    return [tens[n // 10 - 2], *words(n % 10)] if n >= 20 else [small[n]] if n else []
numbers = random.Random(0).sample(range(1, 10_000), 5200)
for name, part in ("train", numbers[200:]), ("test", numbers[:200]):
    with open(f"out/numbers/{name}.jsonl", "w") as file:
        for n in part:
            print(json.dumps({"source": " ".join(str(n)), "text": " ".join(words(n))}), file=file)
PY
python train.py --preset=tiny --loss=flow --data=out/numbers/train.jsonl --source_column=source \
  --vocab_size=320 --length=12 --width=64 --depth=2 --batch_size=40 --max_steps=1500 \
  --out_dir=out/numbers/run "$@"
python probe.py task --ckpt=out/numbers/run --sources=out/numbers/test.jsonl --out_dir=out/numbers
