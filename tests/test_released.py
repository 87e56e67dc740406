import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from conftest import GOLDEN, golden_model, saved, write_stories
from torch.testing import assert_close

import nanodlm
import train
from support import hub


def duo_folder(about, size=64):
    from safetensors.torch import load_file, save_file

    weights = load_file(GOLDEN / "duo_tiny.safetensors")
    for key in filter(re.compile("vocab_embed|output_layer.linear").search, list(weights)):
        weights[key] = torch.randn(size, *weights[key].shape[1:])
    Path("release").mkdir()
    save_file(weights, "release/model.safetensors")
    about |= {"model_length": 16, "architectures": ["Theirs"], "auto_map": {}}
    Path("release/config.json").write_text(json.dumps(about))
    return "release"


def test_duo_samples_by_its_hub_id_and_is_fine_tuned_on_packed_rows(monkeypatch):
    duo_folder({"model_type": "DUO"}, 50_258)
    monkeypatch.setattr(hub, "download", lambda *_: Path("release"))
    assert len(nanodlm.load("s-sahoo/duo").sample(num_samples=1, steps=2)[0].tokens) == 16
    flags = "--init_from=s-sahoo/duo --max_steps=1 --batch_size=2 --eval_size=2 --out_dir=run"
    train.main([*flags.split(), f"--data={write_stories('a.jsonl')}"])
    assert saved("run")["config"]["pack"] and saved("run")["earlier_runs"] == [None]


@pytest.mark.parametrize(
    ("kind", "size", "name"),
    [("mdlm", 50_258, "MDLM"), ("udlm", 64, "UDLM"), (None, 30_522, "UDLM")],
)
def test_mdlm_and_udlm_are_refused_by_name(kind, size, name):
    with pytest.raises(ValueError, match=name):
        nanodlm.load(duo_folder({"model_type": kind}, size))


def test_elf_loads_its_latest_average():
    from safetensors.torch import load_file

    weights = load_file(GOLDEN / "elf_tiny.safetensors")
    zeros = {key: 0 * value for key, value in weights.items()}
    Path("elf").mkdir()
    torch.save({"params": zeros, "ema_params1": weights}, "elf/checkpoint_100")
    torch.save({"params": zeros, "ema_params1": zeros}, "elf/checkpoint_99")
    assert_close(nanodlm.load("elf").net.state_dict(), golden_model("elf_tiny").state_dict())


@pytest.mark.parametrize(("task", "lengths"), [("xsum", (1088, 1024)), ("de-en", (128, 64))])
def test_a_conditional_release_is_known_by_its_name(task, lengths):
    Path(folder := f"ELF-B-{task}-torch").mkdir()
    shutil.copy(GOLDEN / "elf_tiny.safetensors", folder)
    c = nanodlm.load(folder).config
    assert (c.length, c.source_length) == lengths


def test_a_jax_release_is_refused_for_its_twin():
    with pytest.raises(ValueError, match="JAX.*-owt-torch"):
        nanodlm.load("embedded-language-flows/ELF-M-owt")
