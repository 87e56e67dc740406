import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from conftest import (
    FORMATS,
    STORIES,
    masked_lm_folder,
    probed,
    rows_of,
    saved,
    write,
    write_stories,
)
from torch import tensor
from torch.testing import assert_close

import export
import families
import nanodlm
import train
from harness import plan, prepare
from support import UserError, hub


def begun(name, flags=""):
    line = f"--init_from={name} --vocab_size=2048 --length=16 --batch_size=2 --eval_size=2 {flags}"
    line += f" --data={write_stories('a.jsonl')} --max_steps=2 --precision=float32 --out_dir=run"
    train.main(line.split())
    return nanodlm.load("run")


@pytest.mark.parametrize("kind", ["roberta", "bert", "modernbert", "albert", "electra"])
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
    c, _ = plan.planned({"init_from": "hf", "data": "a.jsonl"})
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


@pytest.mark.parametrize("kind", ["bert", "albert", "electra"])
def test_a_small_vocabulary_and_a_narrow_embedding_train_under_the_masked_loss(kind):
    line = f"--init_from={masked_lm_folder(kind)} --loss=masked --length=16 --max_steps=1"
    train.main([*line.split(), f"--data={write_stories('a.jsonl')}", "--out_dir=run"])
    assert 2048 < nanodlm.load("run").config.vocab_size < 8192


def test_a_kept_token_has_the_id_that_its_own_tokenizer_gives_but_an_old_run_keeps_its_ids():
    text = "the old man, and the king."
    model = begun(masked_lm_folder("bert"))
    theirs = hub.pretrained("AutoTokenizer", "bert")(text, add_special_tokens=False).input_ids
    assert [model.tokenizer.originals[i] for i in model.tokenizer.encode([text])[0]] == theirs

    old = nanodlm.load(FORMATS / "4/bert.pt")
    recorded = rows_of(FORMATS / "4/bert.jsonl")[0]
    assert old.tokenizer.encode([recorded["text"]])[0] == recorded["tokens"]
    Path("old").mkdir()
    shutil.copy(FORMATS / "4/bert.pt", "old/ckpt.pt")
    train.main(["--resume", "--out_dir=old", "--max_steps=3", f"--data={FORMATS}/text.txt"])
    assert rows_of("old/log.jsonl")[-1]["loss"] == pytest.approx(recorded["loss"], rel=1e-3)


def test_a_rare_unknown_token_is_counted_and_a_text_that_is_mostly_lost_is_refused(capsys):
    write("rare.jsonl", [{"text": f"{story[:1500]} 🙂"} for story in STORIES[:8]])
    write("lost.jsonl", [{"text": "🙂 第二 and 故事 " * 99}])
    line = f"--init_from={masked_lm_folder('bert')} --length=16 --max_steps=1 --eval_size=2".split()
    train.main([*line, "--data=rare.jsonl"])
    assert "unknown tokens in the text: 8;" in capsys.readouterr().err
    with pytest.raises(ValueError, match="cannot spell .*RoBERTa"):
        train.main([*line, "--data=lost.jsonl"])


def test_a_folder_with_no_tokenizer_and_a_model_that_cannot_be_adapted_get_one_line():
    for file in Path(masked_lm_folder("bert")).glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UserError, match="bert has no tokenizer"):
        begun("bert")

    Path("vocab.txt").write_text("\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *"ACGT", "<mask>"]))
    transformers.EsmTokenizer("vocab.txt").save_pretrained("esm")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.EsmConfig(vocab_size=9, pad_token_id=1, mask_token_id=8, **sizes)
    transformers.EsmForMaskedLM(config).save_pretrained("esm")
    with pytest.raises(UserError, match="esm has no tokenizer.json"):
        begun("esm")


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    ["FacebookAI/roberta-base", "google-bert/bert-base-uncased", "FacebookAI/xlm-roberta-base"],
)
def test_before_training_our_masked_loss_is_that_of_transformers(name):
    """Both are on the same text, with the same masks, and normalised over the same vocabulary."""
    config, start = plan.planned(
        {"init_from": name, "loss": "masked", "preset": "tiny", "max_docs": 60, "eval_size": 0}
    )
    data = prepare.run_data(config, start, torch.device("cpu"))
    model = families.of({"loss": "masked"})(config, data.start)
    prepare.initialise(model, data.text)
    originals = tensor(model.tokenizer.originals[:-1])

    own = hub.pretrained("AutoTokenizer", name)
    text = " ".join(" ".join(story.split()[:300]) for story in STORIES[:4])
    theirs = tensor(own(text, add_special_tokens=False).input_ids[: 16 * 62]).view(16, 62)
    ours = tensor(model.tokenizer.encode([text])[0][: 16 * 62]).view(16, 62)
    assert (originals[ours] == theirs).float().mean() > 0.99

    hit, eos = torch.rand(16, 62) < 0.15, model.tokenizer.eos
    logits = model.logits(F.pad(ours.masked_fill(hit, -1), (1, 1), value=eos))[:, 1:-1]
    ids = F.pad(theirs.masked_fill(hit, own.mask_token_id), (1, 0), value=own.cls_token_id)
    source = hub.network("AutoModelForMaskedLM", name)
    their_logits = source(F.pad(ids, (0, 1), value=own.sep_token_id)).logits[:, 1:-1, originals]
    our_loss, their_loss = (
        F.cross_entropy(x[hit], ours[hit]).item() for x in (logits, their_logits)
    )
    print(f"{name}: ours {our_loss:.3f}, theirs {their_loss:.3f}")
    assert our_loss == pytest.approx(their_loss, rel=0.1)
