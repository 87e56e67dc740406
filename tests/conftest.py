import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ace
import families
import metrics
import probe
import sample
import train
from families import uniform
from harness import prepare, rehearsal
from probes import PROBES
from probes.judge import Judge
from probes.lab import Lab
from support import cli, forks, runtime
from support.text.corpus import Corpus
from support.weights.checkpoint import Checkpoint

ROOT = Path(__file__).parent.parent
GOLDEN = Path(__file__).parent / "golden"
FORMATS = Path(__file__).parent / "formats"
STORIES = [json.loads(line)["text"] for line in (ROOT / "assets/andersen.jsonl").open("rb")]
SMALL = "--preset=tiny --device=cpu --width=16 --heads=2 --depth=1 --length=16 --vocab_size=300"
SMALL += " --batch_size=5 --eval_size=4 --warmup_steps=2 --precision=float32"
SMALL_FLOW = "--loss=flow --channels=8 --bottleneck=8"
torch.set_num_threads(1)  # tensors this small only lose by more
os.environ["OMP_NUM_THREADS"] = "1"  # and so in child processes


def pytest_collection_modifyitems(items):
    has_card = torch.cuda.is_available()  # CUDA reads its environment now, before any test hides it
    for item in items:
        if item.get_closest_marker("cuda") and not has_card:
            item.add_marker(pytest.mark.skip(reason="no CUDA GPU"))


def hide_the_card(patch):
    patch.setattr(torch.cuda, "is_available", lambda: False)
    patch.setenv("CUDA_VISIBLE_DEVICES", "")  # for child processes


@pytest.fixture(autouse=True)
def card_only_where_marked(request, monkeypatch):
    """--device=auto means the CPU, in every test but those marked `cuda`."""
    runtime.pick_device.cache_clear()
    if not request.node.get_closest_marker("cuda"):
        hide_the_card(monkeypatch)
    yield
    torch.set_float32_matmul_precision("highest")  # training on a card changes it


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    cli.ALREADY_SAID.clear()


@pytest.fixture(autouse=True)
def tables_as_they_were():
    """A test may list families, losses and probes of its own."""
    tables = families.FAMILIES, uniform.LOSSES, uniform.SCHEDULES, PROBES
    before, modules, path = [dict(table) for table in tables], set(sys.modules), list(sys.path)
    yield
    for name in set(sys.modules) - modules:
        if name.startswith("fork_"):
            del sys.modules[name]
    if forks.FOLDERS:
        sys.path[:] = path
        forks.FOLDERS.clear()
    for table, entries in zip(tables, before):
        table.clear()
        table.update(entries)


def golden(name):
    return json.loads((GOLDEN / f"{name}.json").read_text())


def golden_model(name):
    """The authors' tiny network, through the loader of released weights."""
    return families.load(GOLDEN / f"{name}.safetensors", "cpu").net.requires_grad_()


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
    write(path, [{"text": story[:1500]} for story in STORIES[:8]])
    return str(path)


def small(flags="", data="stories.jsonl"):
    """train.py's arguments for a run that takes a few milliseconds a step."""
    if not Path(data).exists():
        write_stories(data)
    own_size = "--tokenizer" in flags
    usual = [flag for flag in SMALL.split() if not (own_size and "vocab_size" in flag)]
    return [*usual, f"--data={data}", *flags.split()]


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
            fit(f"{flags} --max_steps=150 --out_dir={name}")
    return {name: str(folder / name) for name in ("duo", "sedd", "flow")}


def tiny(loss, stored=None, **changes):
    """A family with random weights, over so few rows that they can all be listed."""
    given = {"loss": loss, "vocab_size": 3, "length": 4, "width": 8, "depth": 1, "heads": 2}
    family = families.of(given | changes)
    given |= {"micro_batch": 4096} | ({"dropout": 0} if family.Settings.FRAMED else {}) | changes
    config, start = rehearsal.without_data(family.Settings(**given), Checkpoint({}, **stored or {}))
    model = randomised(randomised(family(config, start)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(families, "load", lambda *_: model)
        return sample.load("")


def data_of(run):
    """What a run's text gives: its rows, its validation rows and so on."""
    model = families.load(run, "cpu")
    return prepare.run_data(model.config, model.stored, model.device)


def noisy_rows(model, x, mask=None, step=0):
    """A whole batch after noise, as `forward` takes it."""
    return model.corrupt(x, x >= 0 if mask is None else mask, step)


@torch.no_grad()
def training_mean(model, x):
    return x.shape[1] * float(model.train()(noisy_rows(model, x))["loss"])


def assert_estimates(nats, exact):
    error = float(nats.std()) / len(nats) ** 0.5
    assert abs(float(nats.mean()) - exact) < 3 * error < 0.1 * exact


def letters(count, alphabet="ACGT", seed=0):
    return "".join(random.Random(seed).choices(alphabet, k=count))


class Lengths:
    """A scorer that needs no download."""

    name = "lengths"

    def text_nll(self, texts):
        encoded = [[len(word) for word in text.split()] for text in texts]
        return metrics.text_nll(encoded, lambda x: x[:, 1:] / 10, 64)

    def feature(self, text):
        return torch.tensor([float(text.count(letter)) for letter in "aeiou "])


@pytest.fixture
def no_downloads(monkeypatch):
    monkeypatch.setattr(Judge, "scorer", Lengths())


def probed(line):
    """The rows of a probe, whose figure is not drawn."""
    name, *flags = line.split()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probe.figures, "pictures", lambda *_: {})
        probe.main([name, "--out_dir=probes", *flags])
    return rows_of(f"probes/{name}.jsonl")


def json_tokenizer(kind, texts=None, size=300):
    """A tokenizer.json in the manner of GPT-2, Llama or BERT, or a BPE with no byte or decoder."""
    import tokenizers as library
    from tokenizers import decoders, models, normalizers, trainers

    made = {"bert": library.BertWordPieceTokenizer, "gpt2": library.ByteLevelBPETokenizer}
    texts = texts or [story[:3000] for story in STORIES[:8]]
    if kind in made:
        (result := made[kind]()).train_from_iterator(texts, size, show_progress=False)
    else:
        result = library.Tokenizer(models.BPE(byte_fallback=kind == "llama"))
        if kind == "llama":
            steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            result.normalizer = normalizers.Sequence(steps)
            steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
            result.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        trainer = trainers.BpeTrainer(vocab_size=size, max_token_length=4, show_progress=False)
        result.train_from_iterator(texts, trainer)
    content = json.loads(result.to_str())
    if kind == "llama":
        vocabulary = content["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    Path(f"{kind}.json").write_text(json.dumps(content))
    return f"{kind}.json"


def masked_lm_folder(kind):
    """A small masked LM of that architecture, with random weights, as `transformers` saves it."""
    import transformers

    style = "bert" if kind in ("bert", "albert", "electra") else "gpt2"
    own = transformers.PreTrainedTokenizerFast(
        tokenizer_file=json_tokenizer(style, STORIES[:9], 2100)
    )
    own.add_special_tokens({"mask_token": "[MASK]", "cls_token": "[CLS]", "sep_token": "[SEP]"})
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 1}
    sizes |= {"intermediate_size": 16, "max_position_embeddings": 40, "vocab_size": len(own)}
    sizes |= {"embedding_size": 8} if kind in ("albert", "electra") else {}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    randomised(transformers.AutoModelForMaskedLM.from_config(config)).save_pretrained(kind)
    own.save_pretrained(kind)
    return kind


def token_loss(name, ctr_lambda):
    """Eq. 9, as training computes it."""
    model = tiny(name, ctr_lambda=ctr_lambda)
    return lambda logits, x, z, alpha, dalpha: model.token_loss(logits, x, z, alpha, dalpha, x)[0]


def assert_matches_its_authors(name):
    """LangFlow's or Plaid's network and sampler, plain and steered."""
    model, g = families.load(release(name, 64), "cpu"), golden(f"{name}_tiny")
    x_hat, tokens = model.infer(*(torch.tensor(g[key]) for key in ("z", "p", "gamma")))
    torch.testing.assert_close(x_hat, torch.tensor(g["x_hat"]), atol=1e-4, rtol=0)
    assert tokens.tolist() == g["argmax"]
    for case in g["cases"]:
        noise, hook = (
            iter(torch.tensor(case["noise"])),
            ace.steer(torch.tensor(case["d"]), case["ace_lambda"]),
        )
        *_, last = model.descend(noise.__next__, case["steps"], hook, lambda x: x)
        torch.testing.assert_close(last.z, torch.tensor(case["z_final"]), atol=1e-3, rtol=0)
        assert model.infer(last.z, last.p, last.t)[1].tolist() == case["tokens"]


def texts_of(name, *options):
    return ["".join(document).strip() for document in Corpus(str(name), *options).documents()]


def lab_with(rule, run):
    """A lab whose model's guess is a known function of the tokens shown, on text of one word."""
    Path("ones.txt").write_text(" a" * 3000)
    lab = Lab(
        "uniform", {"ckpt": run, "data": "ones.txt", "num_samples": 8, "steps": 4, "eval_size": 200}
    )
    (model,) = lab.models
    word = model.tokenizer.encode([" a"])[0][0]
    model.infer = lambda z, sigma: 20.0 * torch.nn.functional.one_hot(rule(z, word), 300)
    model.head = lambda features: features
    return lab


def write_sums(path, count=300, columns=("question", "answer")):
    """Pairs with no question twice: 17+4 and 21, and so on."""
    numbers = random.Random(0).sample(range(900), count)
    texts = [(f"{n // 10}+{n % 10}", str(n // 10 + n % 10)) for n in numbers]
    write(path, [dict(zip(columns, pair)) for pair in texts])
    return str(path)


PAIRS = "--source_column=question --text_column=answer --tokenizer=chars"
