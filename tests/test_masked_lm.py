import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from conftest import STORIES, masked_lm_folder, probed, saved, write, write_stories
from torch import tensor
from torch.testing import assert_close

import export
import nanodlm
import train
from harness import plan
from support import hub


def begun(name, flags=""):
    line = f"--init_from={name} --vocab_size=2048 --length=16 --batch_size=2 --eval_size=2 {flags}"
    line += f" --data={write_stories('a.jsonl')} --max_steps=2 --precision=float32 --out_dir=run"
    train.main(line.split())
    return nanodlm.load("run")


@pytest.mark.parametrize("kind", ["roberta", "bert", "modernbert"])
def test_it_starts_as_the_pretrained_model(kind):
    model = begun(masked_lm_folder(kind), "--lr=1e-12")
    source, z = hub.network("AutoModelForMaskedLM", kind), torch.randint(2047, (2, 16))
    originals = tensor(model.tokenizer.originals[:-1])
    _, first, last = model.stored.backbone["special"]
    ids = F.pad(F.pad(originals[z], (1, 0), value=first), (0, 1), value=last)
    theirs = source(inputs_embeds=source.get_input_embeddings()(ids)).logits[:, 1:-1, originals]
    assert_close(model.head(model.infer(z, torch.ones(2)))[..., :-1], theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("loss", ["duo", "nelbo", "masked"])
def test_the_result_resumes_and_is_exported_prompted_and_tuned_without_its_source(loss):
    begun(masked_lm_folder("roberta"), f"--loss={loss}")
    shutil.rmtree("roberta")
    train.main(["--resume", "--out_dir=run", "--max_steps=3"])
    export.main(["--ckpt=run", "--out=hf"])
    text = "第 Zoë"
    assert nanodlm.load("hf").sample(prompt=text, steps=2)[0].text.startswith(text)
    c, _ = plan.planned({"init_from": "hf"})
    assert (c.lr, c.muon_lr) == (saved("run")["config"]["lr"], 0)
    assert probed("nelbo --ckpt=run --eval_size=2")[0]["held_out"] == "unknown"
    if loss != "masked":
        assert nanodlm.load("run").sample(repair=text, keep_bonus=99)[0].text == text


def test_the_vocabulary_is_chosen_without_the_validation_text():
    Path("val.txt").write_text(STORIES[8] * 9)
    plain = begun(
        masked_lm_folder("roberta"),
        f"--val_data={write('b.jsonl', [{'text': STORIES[9]}]) or 'b.jsonl'}",
    )
    shutil.rmtree("run")
    assert begun("roberta", "--val_data=val.txt").stored.vocabulary == plain.stored.vocabulary


def test_another_kind_of_model_loss_or_length_gets_one_line():
    transformers.GPT2Config(architectures=["GPT2LMHeadModel"]).save_pretrained("gpt")
    for name, flags, message in (
        ("gpt", "", "gpt is a gpt2: give a masked LM"),
        (masked_lm_folder("bert"), "--loss=ar", "use duo, nelbo or masked"),
        ("bert", "--length=64", "reads 36 tokens at most"),
    ):
        with pytest.raises(ValueError, match=message):
            begun(name, flags)
    with pytest.raises(ValueError, match="train it first"):
        nanodlm.load("bert")


@pytest.mark.hub
def test_distilroberta_knows_english_from_its_first_step():
    model = begun("distilbert/distilroberta-base", "--loss=masked --lr=1e-9")
    texts = model.sample(prompt="He shook his<gap:1> and said nothing.", temperature=0.01)
    assert texts[0].text.startswith("He shook his head and")
