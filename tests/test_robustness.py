"""Divergence, damage, full disks, and text as people have it."""

import gzip
import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from conftest import fit, rows_of, saved

import probe
import sample
import train
from config import Config
from nanodlm import cli, data, jsonl, loading, runtime, sampler
from nanodlm.corpus import Corpus
from nanodlm.progress import Guard

BPE = data.BPE(300)
TEXTS = ["One, café; two.", 'She said "no".']


def tokens(source, **options):
    return loading.tokens_of(Corpus(str(source), **options), BPE)


def documents(source):
    return ["".join(document).strip() for document in Corpus(source).documents()]


def inflate(monkeypatch, steps):
    """Triples the loss that these steps report."""
    real = train.accumulate
    monkeypatch.setattr(train, "accumulate", lambda *a: real(*a) * (3 if a[4] in steps else 1))


def test_a_diverged_run_fails_and_names_a_checkpoint_that_trains():
    flags = "--lr=30 --muon_lr=0 --warmup_steps=2000 --max_steps=200 --save_every=20 --out_dir=run"
    with pytest.raises(ValueError, match="--init_from=run/before-divergence.pt"):
        fit(f"{flags} --embedding_lr=1")
    with pytest.raises(ValueError, match="before-divergence.pt"):
        train.main(["--resume", "--out_dir=run"])
    fit("--init_from=run/before-divergence.pt --max_steps=40 --out_dir=again")
    assert rows_of("again/log.jsonl")[-1]["nelbo_ppl"] < 300


def test_a_spike_that_recovers_stops_nothing_and_leaves_nothing(monkeypatch):
    inflate(monkeypatch, range(30, 70))
    fit("--max_steps=120 --save_every=10 --out_dir=run")
    assert [path.name for path in Path("run").glob("*.pt")] == ["ckpt.pt"]


@pytest.mark.parametrize(
    "best, latest, kept", [(4, 4.9, False), (4, 5.1, True), (0.01, 0.2, False), (0.01, 0.3, True)]
)
def test_a_rise_counts_from_a_quarter_of_the_loss_or_of_a_nat(best, latest, kept):
    Path("ckpt.pt").write_bytes(b"good")
    guard = Guard(Config(out_dir="."), [best] * 20 + [latest] * 20)
    guard.before_saving()
    assert guard.refuge.exists() == kept


def test_a_run_that_ends_ruined_is_not_called_done(monkeypatch, capsys):
    inflate(monkeypatch, range(20, 40))
    with pytest.raises(ValueError, match="diverged"):
        fit("--max_steps=40 --out_dir=run")
    assert "done" not in capsys.readouterr().err


def test_a_run_that_stays_ruined_stops_early(monkeypatch):
    inflate(monkeypatch, range(40, 10**6))
    monkeypatch.setattr("nanodlm.progress.PATIENCE", 60)
    with pytest.raises(ValueError, match="diverged"):
        fit("--max_steps=10000 --save_every=20 --out_dir=run")
    assert (
        loading.load("run/before-divergence.pt").stored["step"] == 40 < saved("run")["step"] < 200
    )


def test_a_failed_validation_still_saves(monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(train, "validate", fail)
    with pytest.raises(MemoryError):
        fit("--max_steps=3 --out_dir=run")
    assert saved("run")["step"] == 3


def flip(path, position, bit=1):
    content = bytearray(path.read_bytes())
    content[position] ^= bit
    path.write_bytes(content)


def test_any_flipped_bit_in_a_token_cache_is_harmless():
    Path("a.txt").write_text("Some words. " * 50)
    clean = tokens("a.txt")
    expected = clean.stream.tolist(), clean.held_out_from, clean.digest
    (index,) = Path("out/cache").glob("*.json")
    version = index.read_text().index(": 1") + 2  # flipped, that one reads as a newer format
    places = [(index, i) for i in range(index.stat().st_size) if i != version]
    for path, position in [*places, (index.with_suffix(".bin"), 7)]:
        flip(path, position)
        found = tokens("a.txt")
        assert (found.stream.tolist(), found.held_out_from, found.digest) == expected
        index.unlink()
        tokens("a.txt")


def test_a_large_damaged_cache_is_caught_before_any_checkpoint(monkeypatch):
    fit("--fit_vocab=False --max_steps=1 --out_dir=run")
    monkeypatch.setattr(data, "CHECK_AT_ONCE", 0)
    monkeypatch.setattr(data, "CHECKS", {})
    flip(next(Path("out/cache").glob("*.bin")), 8)
    with pytest.raises(ValueError, match=r"tokens-.*\.bin is damaged"):
        train.main(["--resume", "--out_dir=run", "--max_steps=3"])
    assert saved("run")["step"] == 1
    train.main(["--resume", "--out_dir=run", "--max_steps=3"])


def test_damaged_directions_and_kept_samples_are_made_again(runs):
    line = f"drift --ckpt={runs['flow']} --steps=4 --num_samples=2 --direction_samples=6".split()
    probe.main(line)
    before = rows_of("out/probes/drift.jsonl")
    for path in *Path("out/cache").glob("direction-*"), *Path("out/cache").glob("*.jsonl"):
        path.write_bytes(b"damaged\n")
    probe.main(line)
    assert rows_of("out/probes/drift.jsonl") == before


@contextmanager
def disk_with_room_for(size):
    resource = pytest.importorskip("resource")
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limit[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)


def files():
    return {p: p.read_bytes() for p in Path().rglob("*") if p.is_file() and p.suffix != ".lock"}


def test_a_full_disk_is_named_and_leaves_earlier_output_and_no_part(capsys):
    Path("a.txt").write_text("Some words. " * 500)
    probe.main(["transitions"])
    jsonl.append(Path("log.jsonl"), [{"step": 1}])
    before = files()
    for name, work in {
        "tokens-.*bin": lambda: tokens("a.txt"),
        "transitions.jsonl": lambda: probe.main(["transitions"]),
        "log.jsonl": lambda: jsonl.append(Path("log.jsonl"), [{"text": "x" * 999}]),
    }.items():
        with disk_with_room_for(100), pytest.raises(OSError, match=f"not write .*{name}.*space"):
            work()
    assert files() == before


def test_sampling_and_scoring_need_no_folder_to_write_in(runs, capsys):
    Path("out").touch()  # unlike a permission, this stops root too
    sample.main([f"--ckpt={runs['flow']}", "--ace_lambda=2", "--direction_samples=6", "--steps=2"])
    probe.main(["corruption", f"--ckpt={runs['duo']}", "--eval_size=2"])
    said = capsys.readouterr()
    assert "clean_acc" in said.out and "nothing is kept" in said.err


LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.ndjson", LINES),
        ("a.json", LINES),
        ("a.json", json.dumps(TEXTS, indent=1).encode("utf-8-sig")),
        ("a.json", json.dumps([{"text": text} for text in TEXTS]).encode()),
        ("a.jsonl.gz", gzip.compress(LINES)),
        ("a.jsonl.zst", pa.compress(LINES, "zstd", asbytes=True)),
        ("a.tsv", f"id\ttext\r\n1\t{TEXTS[0]}\r\n2\t{TEXTS[1]}\r\n".encode()),
        ("a.csv", f'size, in cm;text\n1,5;"{TEXTS[0]}"\n2;{TEXTS[1]}\n'.encode()),
        ("a.md", data.END.join(TEXTS).encode()),
        ("a", f"\n{data.END}\n".join([*TEXTS, ""]).encode()),
        ("a.TXT.GZ", gzip.compress(data.END.join(TEXTS).encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_kind_of_file_gives_the_same_tokens(name, content):
    Path(name).write_bytes(content)
    Path("clean.jsonl").write_bytes(LINES)
    assert tokens(name).digest == tokens("clean.jsonl").digest


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst"])
def test_a_compressed_file_that_is_cut_short_is_named(name):
    Path(name).write_bytes(
        pa.compress(LINES, "gzip" if "gz" in name else "zstd", asbytes=True)[:-9]
    )
    with pytest.raises(OSError, match=f"cannot read {name}"):
        tokens(name)


@pytest.mark.parametrize("before", range(2**16 - 14, 2**16 + 1, 7))
def test_a_marker_is_found_wherever_a_long_line_is_cut(before, capsys):
    Path("a.txt").write_text("x" * before + f"{data.END}y{data.END}z")
    assert documents("a.txt") == ["x" * before, "y", "z"]
    assert "has 2 <|endoftext|> markers" in capsys.readouterr().err


def test_a_run_from_before_markers_and_markdown_resumes_on_its_own_tokens():
    Path("texts").mkdir()
    Path("texts/a.txt").write_text(f"A little story.{data.END}" * 99)
    Path("texts/b.md").write_text("Notes.")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "of_run", lambda c: Corpus(c.data, first_release=True))
        fit("--fit_vocab=False --max_steps=1 --out_dir=run", data="texts")
    then = saved("run")["tokens"]
    assert tokens("texts").digest != then
    shutil.rmtree("out")
    train.main(["--resume", "--out_dir=run", "--max_steps=2"])
    assert (saved("run")["step"], saved("run")["tokens"]) == (2, then)


@pytest.mark.hub
@pytest.mark.parametrize("vocabulary", ["--fit_vocab", "--fit_vocab=False --vocab_size=32100"])
def test_text_that_t5_cannot_spell_is_refused(vocabulary, capsys):
    pytest.importorskip("transformers")
    Path("a.txt").write_text("从前有一个小女孩住在森林里 a\n" * 200, encoding="utf-8")
    with pytest.raises(ValueError, match="T5 cannot spell 93% .*--encoder=table"):
        fit(f"--loss=flow --encoder=t5 {vocabulary}", data="a.txt")
    assert "of the tokens are <unk>" in capsys.readouterr().err


def test_a_space_before_what_the_model_writes_changes_nothing(runs):
    model = loading.load(runs["duo"])
    for spaced, plain in ("He is ", "He is"), ("He  <gap:2> is ", "He<gap:2> is"):
        templates = (sampler.template(model, sample.Sampler(prompt=p)) for p in (spaced, plain))
        assert torch.equal(*templates)


def test_a_tilde_is_the_home_folder_in_every_path(monkeypatch):
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    fit("--max_steps=1 --out_dir=~/run")
    sample.main(["--ckpt=~/run", "--out=~/a.jsonl", "--steps=2"])
    probe.main(["curves", "--ckpt=~/run,~/run", "--out_dir=~/curves"])
    assert {path.name for path in Path("home").iterdir()} == {"run", "a.jsonl", "curves"}
    assert not Path("~").exists()


def test_a_list_of_no_names_is_an_error():
    with pytest.raises(ValueError, match="names nothing"):
        probe.main(["corruption", "--ckpt=,"])


def test_a_name_cannot_drive_the_terminal(runs, capsys):
    shutil.copytree(runs["duo"], "a\x1b[2J")
    sample.main(["--ckpt=a\x1b[2J", "--steps=2"])
    with pytest.raises(SystemExit) as stop:
        cli.run(lambda: sample.main(["--ckpt=b\x1b[2J"]))
    said = capsys.readouterr().err + stop.value.code
    assert "\x1b" not in said and said.count(r"\x1b[2J") == 2


def test_a_gpu_that_torch_cannot_use_is_mentioned(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    runtime.mention_idle_gpu.cache_clear()
    runtime.pick_device("cpu")
    assert not capsys.readouterr().err
    assert runtime.pick_device("auto") == runtime.pick_device("auto") == torch.device("cpu")
    assert capsys.readouterr().err.count("finds no GPU") == 1
