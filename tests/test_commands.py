import dataclasses
import os
import re
import shutil
import socket
from pathlib import Path

import pytest
from conftest import ROOT, command, rows_of, small

import bench
import config
import export
import probe
import sample
import train
from nanodlm import cli, data, loading
from probes import context

MAINS = {"train": train.main, "sample": sample.main, "probe": probe.main, "bench": bench.main}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --nonsense=1", "unrecognized arguments: --nonsense"),
        ("train --ctr=1", "unrecognized"),
        ("train --ace_lambda=2", "unrecognized"),
        ("train --loss=flow --ctr_lambda=0.02", "--ctr_lambda does not apply to --loss=flow"),
        ("train --channels=8", "--channels does not apply"),
        ("train --ctr_lambda=-1", "must be 0 or more"),
        ("train --ctr_lambda=nan", "finite"),
        ("train --max_steps=0", "above 0"),
        ("train --compile=maybe", "invalid boolean"),
        ("train --preset=paper --width=100", "even multiple of --heads=12"),
        ("train --vocab_size=100", "from 257"),
        ("train --dropout=1", "below 1"),
        ("train --device=cuda:99", "not on this machine"),
        ("train --preset=paper --width=786432", "needs at least .* GB"),
        ("train --depth=100000000", "needs at least .* GB"),
        ("train --data=missing.txt", "no file or folder 'missing.txt'"),
        ("train --resume", "no run to resume"),
        ("train --loss=flow --attractor_weight=7", "add --init_from"),
        ("sample --ckpt=out/missing", "no checkpoint out/missing"),
        ("sample --ctr_lambda=0.02", "unrecognized"),
        ("sample --ace_lambda=2 --greedy_steps=1", "--ace_lambda is for flows"),
        ("sample --steps=2 --greedy_steps=3", "more than --steps"),
        ("sample --steps=0", "above 0"),
        ("sample --top_p=2", "below 1"),
        ("sample --temperature=0.5 --cfg=1", "--cfg is for flows and --temperature is not"),
        ("sample --repair=", "--repair takes a text"),
        ("sample --out=k --gif=k", "are one file"),
        ("train --tokenizer=bytes --vocab_size=300", "has a size of its own"),
        ("train --tokenizer=missing.json", "give chars, bytes or a tokenizer.json"),
        ("train --loss=ar --ctr_lambda=0.02", "--ctr_lambda does not apply to --loss=ar"),
        ("train --lr_decay=2", "a share of the run"),
        ("probe score --bar=5", "for 5%, give 0.05"),
        ("probe nothing", "no probe 'nothing'"),
        ("probe score", "give --texts"),
        ("probe score --texts=missing.jsonl", "no file"),
        ("probe score --metrics=bleu,blue", "has no blue"),
        ("probe transitions --sweep=2", "--sweep takes"),
        ("bench --only=all", "give some of"),
    ],
)
def test_a_mistake_is_one_line_before_any_work(line, message):
    name, *flags = line.split()
    with pytest.raises(SystemExit) as stop:
        cli.run(lambda: MAINS[name](flags))
    assert re.match(f"error: .*{message}", stop.value.code) and "\n" not in stop.value.code
    assert not [path for path in Path().glob("**/*") if path.is_file()]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (train.torch.OutOfMemoryError("CUDA out of memory."), "lower --micro_batch"),
        (ModuleNotFoundError("No module", name="wordfreq"), r'pip install "\.\[metrics\]"'),
    ],
)
def test_memory_and_missing_extras_name_their_remedy(error, message):
    def fail():
        raise error

    with pytest.raises(SystemExit, match=message):
        cli.run(fail)


def test_flag_forms_and_precedence():
    flags = cli.parse(config.Config, ["--compile=False", "--lr", "1", "--resume"], "")
    assert flags == {"compile": False, "lr": 1.0, "resume": True}
    c = config.resolve({"preset": "tiny", "width": 64})
    assert (c.clip, c.depth, c.width) == (1, 3, 64)


@pytest.mark.parametrize(
    "settings", [config.Config, sample.Settings, context.Settings, bench.Settings, export.Settings]
)
def test_help_explains_every_flag(settings, capsys):
    with pytest.raises(SystemExit):
        cli.parse(settings, ["--help"], "")
    text = " ".join(capsys.readouterr().out.split("options:")[1].split())
    for field in dataclasses.fields(settings):
        assert re.search(rf"--{field.name} \S+ \w", text)
        assert field.default in (None, "") or f"[{field.default}" in text.replace("- ", "-")


@pytest.fixture
def offline():
    """No compiler, and a hub that refuses every connection."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": "hf"}
        yield {
            "PATH": "",
            "CXX": "none",
            "OMP_NUM_THREADS": os.getenv("OMP_NUM_THREADS", "2"),
        } | hub


@pytest.mark.slow
def test_the_real_commands_need_no_network_and_no_compiler(offline):
    trained = command("train.py", *small("--ctr_lambda=0.02 --max_steps=5"), env=offline)
    assert trained.returncode == 0 and trained.stderr.startswith("preset tiny (--preset=paper")
    assert "CTR-Reg weight 3.35" in trained.stderr and "tokens/s" in trained.stderr

    steered = command("sample.py", "--ace_lambda=2", "--num_samples=1", env=offline)
    assert len(steered.stdout.split()) > 20 and "shipped demo-fables" in steered.stderr
    assert "seq-rep-4" in steered.stderr.splitlines()[-1]

    assert command("probe.py", "corruption", "--eval_size=64", env=offline).returncode == 0
    plain, ctr = rows_of("out/probes/corruption.jsonl")[1::4]
    assert ctr["clean_acc"] > plain["clean_acc"] + 0.2


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("train.py --preset=tiny --data=openwebtext", "Skylion007/openwebtext"),
        ("sample.py --ckpt=s-sahoo/duo", "s-sahoo/duo"),
        ("probe.py score --texts=andersen --scorer=openai-community/gpt2", "openai-community/gpt2"),
    ],
)
@pytest.mark.slow
def test_a_download_that_cannot_happen_is_named(offline, line, wanted):
    pytest.importorskip("transformers")
    result = command(*line.split(), env=offline)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert re.match(f"error: cannot .*{wanted}.*network", result.stderr.splitlines()[-1])


def test_bench_reports_every_part(capsys):
    flags = "--preset=tiny --length=8 --steps=4 --repeats=1 --compile=False"
    bench.main([*flags.split(), "--only=sampling,training,whole,memory,flow"])
    out = capsys.readouterr().out
    for case in "ancestral step, ours", "training sedd, ours", "curriculum", "hours", "ACE":
        assert case in out


def test_files_of_format_1_still_open():
    folder = ROOT / "tests" / "formats"
    tokens = data.open_cache(folder / "tokens.json")
    assert (
        data.BPE(300).decode(tokens.stream.tolist()) == (folder / "text.txt").read_text() + data.END
    )
    for name in "duo", "flow":
        Path(name).mkdir()
        Path(name, "ckpt.pt").write_bytes((folder / f"{name}.pt").read_bytes())
        steer = [f"--direction={folder}/direction.pt", "--ace_lambda=2"] * (name == "flow")
        sample.main([f"--ckpt={name}", f"--out={name}.jsonl", "--device=cpu", "--steps=4", *steer])
        assert rows_of(f"{name}.jsonl") == rows_of(folder / f"{name}.jsonl")
        train.main(["--resume", f"--out_dir={name}", "--max_steps=4", f"--data={folder}/text.txt"])
        assert loading.load(name).stored["step"] == 4
    probe.main(["score", f"--texts={folder}/flow.jsonl", "--scorer=none"])
    assert rows_of("out/probes/score.jsonl")[0]["n"] == 4

    Path("tokens.bin").touch()
    Path("tokens.json").write_text('{"format": 3}')
    with pytest.raises(ValueError, match="newer nanoDLM"):
        data.open_cache(Path("tokens.json"))


@pytest.mark.parametrize("name", ["duo", "flow"])
def test_files_of_format_2_still_open(name, monkeypatch):
    folder = ROOT / "tests" / "formats" / "2"
    shutil.copytree(folder, "out/cache")  # the flow's latents, so that it resumes without T5
    monkeypatch.setattr("nanodlm.pretrained.load", None)
    Path(name).mkdir()
    shutil.copy(folder / f"{name}.pt", f"{name}/ckpt.pt")
    steer = [f"--direction={folder}/direction.pt", "--ace_lambda=2"] if name == "flow" else []
    sample.main([f"--ckpt={name}", f"--out={name}.jsonl", "--device=cpu", "--steps=4", *steer])
    assert rows_of(f"{name}.jsonl") == rows_of(folder / f"{name}.jsonl")
    train.main(["--resume", f"--out_dir={name}", "--max_steps=4", f"--data={folder}/../text.txt"])
    assert loading.load(name).stored["step"] == 4


@pytest.mark.parametrize("name", ["duo", "masked", "ar"])
def test_files_of_format_3_still_open(name):
    pytest.importorskip("tokenizers")
    folder = ROOT / "tests" / "formats" / "3"
    Path(name).mkdir()
    shutil.copy(folder / f"{name}.pt", f"{name}/ckpt.pt")
    sample.main([f"--ckpt={name}", f"--out={name}.jsonl", "--device=cpu"])
    assert rows_of(f"{name}.jsonl") == rows_of(folder / f"{name}.jsonl")
    train.main(["--resume", f"--out_dir={name}", "--max_steps=4", f"--data={folder}/../text.txt"])
    assert loading.load(name).stored["step"] == 4
    wide = data.open_cache(folder / "tokens.json").stream  # which is a token cache's format 2
    assert wide.tolist() == [*(65_536 + ord(letter) for letter in "wide"), 70_000]
