import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import train
from nanodlm import loading

ROOT = Path(__file__).parent.parent
GOLDEN = Path(__file__).parent / "golden"
FORMATS = Path(__file__).parent / "formats"
SMALL = "--preset=tiny --device=cpu --width=16 --heads=2 --depth=1 --length=16 --vocab_size=300"
SMALL += " --batch_size=5 --eval_size=4 --warmup_steps=2 --precision=float32"
SMALL_FLOW = "--loss=flow --channels=8 --bottleneck=8"
torch.set_num_threads(1)  # tensors this small only lose by more
os.environ["OMP_NUM_THREADS"] = "1"  # and so in child processes


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA GPU"))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def golden(name):
    return json.loads((GOLDEN / f"{name}.json").read_text())


def golden_model(name):
    """The authors' tiny network, through the loader of released weights."""
    pytest.importorskip("safetensors")
    config, content = loading.read(str(GOLDEN / f"{name}.safetensors"))
    net = loading.build(config).eval()
    loading.restore(net, content["ema"], name)
    return net


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def randomised(net):
    """A fresh network's zeroed layers would hide most mistakes."""
    for parameter in net.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return net


def write(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def release(name, size=None):
    """The golden LangFlow or Plaid as its authors ship it, with `size` tokens."""
    import tokenizers
    from safetensors.torch import load_file, save_file

    size = size or {"langflow": 50_257, "plaid": 257}[name]
    weights = load_file(GOLDEN / f"{name}_tiny.safetensors")
    for key, value in sorted(weights.items()):
        by_token = ("vocab_embed", "t_layer.linear", "matrix", "t_linear.")
        if size != 64 and any(part in key for part in by_token) and len(value) == 64:
            weights[key] = torch.randn(size, *value.shape[1:])
    Path(name).mkdir()
    if name == "langflow":
        save_file(weights, "langflow/model.safetensors")
        Path("langflow/config.json").write_text('{"model_length": 24}')
        return name
    for part in "model", "embedding_matrix", "noise_schedule", "gamma_bounds":
        own = {k.partition("/")[2]: v for k, v in weights.items() if k.startswith(f"{part}/")}
        torch.save(own, f"plaid/{part}.pt")
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(["the old man"], vocab_size=257, special_tokens=["<end>"])
    bpe.save("plaid/owt2_tokenizer.json")
    return name


def write_stories(path):
    with (ROOT / "assets" / "andersen.jsonl").open(encoding="utf-8") as file:
        texts = [json.loads(next(file))["text"][:1500] for _ in range(8)]
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def small(flags="", data="stories.jsonl"):
    """train.py's arguments for a run that takes a few milliseconds a step."""
    if not Path(data).exists():
        write_stories(data)
    return [*SMALL.split(), f"--data={data}", *flags.split()]


def fit(flags, **options):
    train.main(small(flags, **options))


def saved(folder):
    return torch.load(Path(folder) / "ckpt.pt", weights_only=True)


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def command(script, *arguments, **options):
    line = [sys.executable, str(ROOT / script), *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=600, **options)


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """A briefly trained run of each kind, by loss."""
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, flags in ("duo", ""), ("sedd", "--loss=sedd"), ("flow", SMALL_FLOW):
            fit(f"{flags} --max_steps=200 --out_dir={name}")
    return {name: str(folder / name) for name in ("duo", "sedd", "flow")}
