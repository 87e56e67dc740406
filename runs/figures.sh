#!/usr/bin/env bash
# The pictures in the README and docs, under out/figures; copy them to docs/figures.
# curves.png needs the runs of demos.sh: probe.py curves --ckpt=out/demos/demo-tales,out/demos/demo-tales-ctr
set -euo pipefail
D=out/figures
python probe.py markov --out_dir=$D
python probe.py corruption --keep_bonus=2 --out_dir=$D
python probe.py churn --keep_bonus=2 --num_samples=64 --out_dir=$D
python probe.py window --num_samples=100 --scorer=distilbert/distilgpt2 --out_dir=$D

python - <<'PY'
from pathlib import Path
import metrics, nanodlm
from nanodlm import show
from nanodlm.sampler import Sampler
from nanodlm.watcher import Watcher
from sample import samples

# The greedy steps that the lesson's two `--show` commands end with.
for name in "demo-tales", "demo-tales-ctr":
    model, s = nanodlm.load(name), Sampler(num_samples=1, steps=84, greedy_steps=20)
    list(samples(model, s, watch=(watcher := Watcher(model, s, live=False))))
    show.save_gif(Path(f"out/figures/{name}.gif"), watcher.frames[-20:], 60)

# The pair that `sample.py --ace_lambda=2` ends with: of four seeds, the one that repeats most.
model = nanodlm.load("demo-fables")
pairs = zip(model.sample(), model.sample(ace_lambda=2))
pair = max(pairs, key=lambda pair: metrics.seq_rep(pair[0].text))
for name, title, sample in zip(["looping", "escaping"], ["Without ACE", "With ACE"], pair):
    title += f": seq-rep-4 {metrics.seq_rep(sample.text):.0%}"
    show.save_gif(Path(f"out/figures/{name}.gif"), [(title, show.repeats(sample.text))], 60)
PY
