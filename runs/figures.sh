#!/usr/bin/env bash
# The pictures in the README and docs, under out/figures; copy them to docs/figures.
# families.gif needs the runs of families.sh, and curves.png those of docs/forking.md's first example.
set -euo pipefail
D=out/figures NOVELS="--ckpt=demo-novels,demo-novels-ctr --keep_bonus=3"
python probe.py markov --out_dir=$D
python probe.py corruption $NOVELS --eval_size=128 --out_dir=$D
python probe.py churn $NOVELS --num_samples=16 --out_dir=$D
python probe.py window --num_samples=100 --scorer=distilbert/distilgpt2 --out_dir=$D
python probe.py samplers --num_samples=64 --scorer=distilbert/distilgpt2 --out_dir=$D
python probe.py curves --ckpt=out/base-0,out/ctr-0 --out_dir=$D
[ -e $D/sudoku.gif ] || python examples/sudoku.py --gif=$D/sudoku.gif

python - <<'PY'
from pathlib import Path
import metrics, nanodlm
from PIL import Image, ImageSequence
from sample import samples
from support import show

def frames_of(model, **flags):
    s = model.Sampler(num_samples=1, **flags)
    film = show.Film(model.name, model.tokenizer.pieces, model.total_steps(s))
    list(samples(model, s, watch=film))
    return film.frames

# The greedy steps that the lesson's two `--show` commands end with.
for name in "demo-novels", "demo-novels-ctr":
    frames = frames_of(nanodlm.load(name), steps=84, greedy_steps=20)
    show.save_gif(Path(f"out/figures/{name}.gif"), frames[-20:], 64)

# The pair that `sample.py --ace_lambda=2` ends with: of four seeds, the one that repeats most.
model = nanodlm.load("demo-fables")
pairs = zip(model.sample(), model.sample(ace_lambda=2))
pair = max(pairs, key=lambda pair: metrics.seq_rep(pair[0].text))
for name, title, sample in zip(["looping", "escaping"], ["Without ACE", "With ACE"], pair):
    title += f": seq-rep-4 {metrics.seq_rep(sample.text):.0%}"
    show.save_gif(Path(f"out/figures/{name}.gif"), [(title, show.repeats(sample.text))], 60)

# Three families side by side. Each takes 63 steps, and its frames are numbered, so none is merged.
columns = []
for name, title in ("uniform-ctr", "Uniform"), ("masked", "Masked"), ("ar", "Autoregressive"):
    model = nanodlm.load(f"out/families/{name}")
    flags = {"Uniform": {"steps": 63, "greedy_steps": 16}, "Masked": {"steps": 63}}.get(title, {})
    frames = [(f"{title}, step {i}", spans) for i, (_, spans) in enumerate(frames_of(model, **flags), 1)]
    show.save_gif(path := Path(f"out/figures/{name}.gif"), frames, 32)
    columns.append([frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open(path))])
width, height, wide = columns[0][0].width, max(frames[0].height for frames in columns), []
for frames in zip(*columns):
    image = Image.new("RGB", (3 * width, height), "white")
    for index, frame in enumerate(frames):
        image.paste(frame, (index * width, 0))
    wide.append(image.quantize(16))
timing = {"duration": [150] * (len(wide) - 1) + [3000], "loop": 0}
wide[0].save("out/figures/families.gif", save_all=True, append_images=wide[1:], **timing)
PY
