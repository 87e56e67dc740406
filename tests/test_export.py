import json
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from conftest import (
    FORMATS,
    STORIES,
    fit,
    json_tokenizer,
    masked_lm_folder,
    probed,
    rows_of,
    saved,
    small,
    write,
    write_stories,
    write_sums,
)

import export
import nanodlm
import sample
import train
from support import files, hub


@pytest.mark.parametrize("name", ["duo", "flow"])
def test_a_folder_and_a_file_give_the_same_samples(runs, name):
    steered = {"ace_lambda": 2, "direction_samples": 6} if name == "flow" else {}
    for out in "hf/", "one.pt":
        export.main([f"--ckpt={runs[name]}", f"--out={out}", "--direction_samples=6"])
    shutil.rmtree("out", ignore_errors=True)
    folder, file = (nanodlm.load(out).sample(steps=4, **steered) for out in ("hf", "one.pt"))
    assert [s[:2] for s in folder] == [s[:2] for s in file] and not Path("out").exists()
    assert Path("one.pt").stat().st_size < Path(runs[name], "ckpt.pt").stat().st_size / 3
    fit("--init_from=hf --max_steps=1 --out_dir=tuned")
    assert saved("tuned")["vocabulary"] == saved(runs[name])["vocabulary"]


def test_a_folder_opens_with_safetensors_and_json_and_its_card_has_the_bound(runs):
    from safetensors.numpy import load_file

    export.main([f"--ckpt={runs['duo']}", "--out=hf"])
    weights, about = (
        load_file("hf/model.safetensors"),
        json.loads(Path("hf/config.json").read_text()),
    )
    pieces = json.loads(Path("hf/tokens.json").read_text())
    assert weights["embedding"].shape == (len(pieces), about["width"]) and " the" in pieces
    card = Path("hf/README.md").read_text()
    bits = float(re.search(r"([\d.]+) bits per byte", card)[1])
    logged = rows_of(f"{runs['duo']}/log.jsonl")[-1]
    assert bits == pytest.approx(logged["bits_per_byte"], rel=0.15)
    assert "OWNER/NAME" in card and "'hf'" not in card
    assert not any(
        str(Path(runs["duo"]).parent).encode() in f.read_bytes() for f in Path("hf").iterdir()
    )


def test_a_folder_is_taken_by_its_hub_id(runs, monkeypatch):
    export.main([f"--ckpt={runs['duo']}", "--out=hf"])
    monkeypatch.setattr(hub, "download", lambda name, *_: Path({"some/model": "hf"}[name]))
    assert nanodlm.load("some/model").sample(steps=2) == nanodlm.load("hf").sample(steps=2)


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        ("x.safetensors", "give --out"),
        ("", "give --out"),
        ("mine", "mine exists"),
        ("mine/notes.txt", "notes.txt exists"),
    ],
)
def test_nothing_of_the_users_is_replaced(runs, out, cause):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=cause):
        export.main([f"--ckpt={runs['duo']}", f"--out={out}"])
    assert Path("mine/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("saved_step", [0, 2])
def test_an_unfinished_run_is_not_passed_off_as_finished(saved_step, monkeypatch, capsys):
    real_step = train.compute_gradients

    def dying(run, batch, step):
        if step == saved_step + 1:
            raise RuntimeError("killed")
        return real_step(run, batch, step)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="killed"):
        patch.setattr(train, "compute_gradients", dying)
        fit("--max_steps=4 --save_every=2 --out_dir=run")
    export.main(["--ckpt=run", "--out=early"])
    assert f"unfinished run, which had taken {saved_step} of its 4" in capsys.readouterr().err

    train.main(["--resume", "--out_dir=run"])
    export.main(["--ckpt=run", "--out=late"])
    assert "unfinished run" not in capsys.readouterr().err
    assert "4 of 4 steps" in Path("late/README.md").read_text()
    assert "4 of 4 steps" not in Path("early/README.md").read_text()


def test_a_users_corpus_is_never_taken_for_ours_of_the_same_name():
    Path("data/andersen").mkdir(parents=True)
    write_stories("data/andersen/a.jsonl")
    fit("--max_steps=1 --out_dir=run", data="data/andersen")
    export.main(["--ckpt=run", "--out=shared.pt"])
    with pytest.raises(ValueError, match="does not say what it was trained on: give --data"):
        train.main(["--init_from=shared.pt", "--max_steps=1"])


def test_an_export_of_an_older_run_holds_no_path():
    content = torch.load(FORMATS / "3/ar.pt")
    content["config"] |= {"data": "/private/a.txt", "out_dir": "/private/run"}
    torch.save(content, "old.pt")
    export.main(["--ckpt=old.pt", "--out=hf"])
    assert not any(b"private" in file.read_bytes() for file in Path("hf").iterdir())


def contents(out):
    """All that an export holds but its weights, as text."""
    if Path(out).is_file():
        return repr({k: v for k, v in torch.load(out).items() if k not in ("model", "ema")})
    return "".join(f.read_text() for f in Path(out).iterdir() if f.suffix != ".safetensors")


@pytest.mark.parametrize("out", ["hf", "one.pt"])
def test_nothing_but_the_weights_depends_on_a_secret_in_the_training_text(out):
    exports = []
    for pin in "6305", "1234":
        Path(pin).mkdir()
        texts = [f"card PIN {pin}, 0123456789", *(story[:900] for story in STORIES[:8])]
        write(f"{pin}/a.jsonl", [{"text": text} for text in texts])
        fit(f"--tokenizer=chars --max_steps=1 --out_dir={pin}/run", data=f"{pin}/a.jsonl")
        export.main([f"--ckpt={pin}/run", f"--out={pin}/{out}"])
        exports.append(re.sub(r"bound at .*", "", contents(f"{pin}/{out}")))
        stored = nanodlm.load(f"{pin}/{out}").stored
        assert stored.earlier_runs == [] and stored.tokens == ""
    assert sorted(exports[0].splitlines()) == sorted(exports[1].splitlines())


@pytest.mark.parametrize("out", ["hf", "one.pt"])
@pytest.mark.parametrize("kind", ["masked LM", "tokenizer"])
def test_an_export_names_no_file_folder_or_column_of_the_users(kind, out):
    Path("hush").mkdir()
    if kind == "tokenizer":
        shutil.move(json_tokenizer("gpt2"), "hush/hush.json")
        flags = small("--tokenizer=hush/hush.json")
    else:
        shutil.move(masked_lm_folder("roberta"), "hush/hush")
        about = json.loads(Path("hush/hush/config.json").read_text())
        about |= {"trained_on": "hush.csv", "id2label": {"0": "hush", "1": "no"}}
        Path("hush/hush/config.json").write_text(json.dumps(about))
        flags = ["--init_from=hush/hush", "--length=16", "--batch_size=2"]
    write_sums("hush/hush.jsonl", columns=("hush_in", "hush_out"))
    flags += ["--data=hush/hush.jsonl", "--source_column=hush_in", "--text_column=hush_out"]
    train.main([*flags, "--eval_size=0", "--max_steps=1", "--out_dir=hush/run"])
    export.main(["--ckpt=hush/run", f"--out=hush/{out}"])
    text = contents(f"hush/{out}")
    assert "hush" not in text and str(Path.cwd()) not in text
    assert len(nanodlm.load(f"hush/{out}").sample(prompt="1+1", steps=2)) == 1


def test_an_old_export_loses_its_hashes_when_it_is_made_again():
    assert "passages" in (FORMATS / "4/flow/extras.json").read_text()
    export.main([f"--ckpt={FORMATS}/4/flow", "--out=hf", "--direction_samples=6"])
    assert "passages" not in contents("hf")


def test_public_text_is_still_known_and_a_fine_tune_from_private_text_says_it_cannot_tell(
    runs, capsys
):
    export.main(["--ckpt=demo-tales", "--out=public.pt"])
    assert probed("corruption --ckpt=public.pt --eval_size=4")[0]["held_out"] == "yes"
    export.main([f"--ckpt={runs['duo']}", "--out=private.pt"])
    capsys.readouterr()
    fit("--init_from=private.pt --max_steps=1")
    assert "validation may overlap" in capsys.readouterr().err


def test_the_card_names_the_base_model_and_its_licence(runs, monkeypatch):
    Path("README.md").write_text("---\nlicense: apache-2.0\n---\nTheir card")
    monkeypatch.setattr(hub, "file_of", lambda name, file: Path(file))
    torch.save(saved(runs["duo"]) | {"base_model": "some/model"}, "tuned.pt")
    export.main(["--ckpt=tuned.pt", "--out=hf"])
    metadata = huggingface_hub.metadata_load("hf/README.md")
    assert (metadata["base_model"], metadata["license"]) == ("some/model", "apache-2.0")


def test_a_choice_is_kept_whatever_the_folder_holds(runs):
    Path("table").mkdir()
    export.main([f"--ckpt={runs['flow']}", "--out=a.pt", "--direction_samples=6"])
    assert nanodlm.load("a.pt").config.encoder == "table"


def test_a_hub_data_set_may_be_private(runs):
    run = saved(runs["duo"])
    torch.save(run | {"config": run["config"] | {"data": "acme/patients"}}, "run.pt")
    export.main(["--ckpt=run.pt", "--out=a.pt"])
    assert b"patients" not in Path("a.pt").read_bytes() and not nanodlm.load("a.pt").stored.tokens


def test_our_own_export_is_no_pretrained_model(runs):
    export.main([f"--ckpt={runs['duo']}", "--out=first"])
    fit("--init_from=first --max_steps=1 --out_dir=tuned")
    export.main(["--ckpt=tuned", "--out=second"])
    assert "made from" not in Path("second/README.md").read_text()


def test_an_export_that_is_cut_short_leaves_nothing_in_the_way(runs, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "write_text", Mock(side_effect=KeyboardInterrupt))
        export.main([f"--ckpt={runs['duo']}", "--out=hf"])
    assert not Path("hf").exists()

    export.main([f"--ckpt={runs['duo']}", "--out=hf"])
    Path("hf/config.json").unlink()  # as an earlier release could leave it
    with pytest.raises(ValueError, match="lacks its config.json"):
        nanodlm.load("hf")


def test_the_direction_of_an_exported_folder_steers_another_model(runs):
    export.main([f"--ckpt={runs['flow']}", "--out=hf", "--direction_samples=6"])
    model = nanodlm.load(runs["flow"])
    d = sample.direction(model, model.Sampler(direction="hf"))
    torch.testing.assert_close(d, nanodlm.load("hf").stored.direction["d"])


GLOSSARY = """
from dataclasses import dataclass
import families
from config import Fresh
from families import masked

@dataclass
class MySettings(masked.Masked.Settings):
    glossary: str = "/home/hush/terms.txt"
    notes: Fresh[str] = ""
    rates: str = "0.1,0.5"

class Mine(masked.Masked):
    Settings = MySettings

families.FAMILIES["mine"] = Mine
"""


@pytest.mark.parametrize("out", ["hf", "one.pt"])
def test_a_forks_paths_stay_out_of_an_export_which_still_computes_what_its_run_does(out):
    Path("mine.py").write_text(GLOSSARY)
    flags = "--fork=mine.py --loss=mine --max_steps=1"
    fit(f"{flags} --notes=hush.txt --rates=0.2,0.3 --out_dir=run")
    export.main(["--ckpt=run", f"--out={out}"])
    config = nanodlm.load(out).config
    assert "hush" not in contents(out) and "mine.py" in contents(out)
    assert (config.glossary, config.rates) == ("/home/hush/terms.txt", "0.2,0.3")

    fit(f"{flags} --glossary=other/hush --out_dir=other")
    with pytest.raises(ValueError, match="--glossary looks like a path"):
        export.main(["--ckpt=other", "--out=refused"])


def test_a_card_names_the_extra_that_its_model_needs(runs):
    for ckpt, out in (FORMATS / "4/bert.pt", "bert"), (runs["duo"], "duo"):
        export.main([f"--ckpt={ckpt}", f"--out={out}"])
        assert ('".[hub]"' in Path(out, "README.md").read_text()) == (out == "bert")


def test_an_export_never_takes_another_column_for_one_whose_name_it_withholds():
    write("a.jsonl", [{"text": f"{n}", "hush": "a", "source": "web"} for n in range(100)])
    flags = "--source_column=text --text_column=hush --tokenizer=chars --max_steps=1 --out_dir=run"
    fit(flags, data="a.jsonl")
    export.main(["--ckpt=run", "--out=hf"])
    with pytest.raises(ValueError, match="set --text_column"):
        probed("task --ckpt=hf --sources=a.jsonl")

    # Nor does a fine-tune of it claim to know what it has been trained on.
    flags = "--init_from=hf --data=a.jsonl --text_column=hush --max_steps=1 --out_dir=tuned"
    train.main(flags.split())
    assert probed("task --ckpt=tuned --sources=a.jsonl")[0]["trained_on"] is None
