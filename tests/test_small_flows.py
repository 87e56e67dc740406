"""The fitted vocabulary, the toy language, and small flows on T5's latents."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, fit, rows_of, saved, small
from torch.testing import assert_close

import config
import metrics
import sample
import train
from nanodlm import corpus, data, fables, latents, loading, pretrained, runtime, scoring, vocabulary
from nanodlm.corpus import Corpus

T5_FLOW = "--loss=flow --encoder=t5 --channels=8 --bottleneck=8 --data=fables --max_docs=12"


def tales(count):
    lines = (ROOT / "assets" / "andersen.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["text"] for line in lines[:count]]


@pytest.mark.parametrize("size", [257, 600])
def test_a_fitted_vocabulary_spells_any_text(size):
    gpt2 = data.BPE()
    fitted = vocabulary.Fitted(vocabulary.fit(gpt2, np.array(gpt2.encode(tales(1))[0]), size))
    texts = ["", "Zürich 第二 🙂\n\n\tantidisestablishmentarianism <|endoftext|>", "=" * 300]
    rows = fitted.encode(texts)
    assert list(map(fitted.decode, rows)) == texts
    assert fitted.eos == size - 1 and max(sum(rows, [])) < fitted.eos


def test_a_fitted_vocabulary_splits_fewer_words_than_a_slice_on_unseen_text():
    *seen, unseen = tales(9)
    stream = np.array(sum(data.BPE().encode(seen), []))
    fitted = vocabulary.Fitted(vocabulary.fit(data.BPE(), stream, 2048))
    words = [f" {word}" for word in unseen.split() if word.isalpha()]
    ours, sliced = (sum(len(ids) > 1 for ids in t.encode(words)) for t in (fitted, data.BPE(2048)))
    assert ours < 0.75 * sliced


def test_a_fine_tune_on_other_text_keeps_the_vocabulary(runs):
    Path("other.txt").write_text("Quite other words. " * 200)
    fit(f"--init_from={runs['duo']} --max_steps=1 --out_dir=run", data="other.txt")
    assert saved("run")["vocabulary"] == saved(runs["duo"])["vocabulary"]
    fit("--fit_vocab=False --max_steps=1 --out_dir=slice")
    assert loading.load("slice").tokenizer.name == "gpt2-300"


def test_the_fables_never_change_and_differ_in_repetition():
    stories = ["".join(story) for story in Corpus("fables").documents()]
    assert hashlib.sha256("\n".join(stories).encode()).hexdigest()[:12] == "190756bda8e1"
    assert all(all(fables.grammatical(story)) for story in stories[:200])
    low, high = np.percentile([metrics.seq_rep(story) for story in stories], [25, 95])
    assert low == 0 and high > 0.2


@pytest.mark.parametrize(
    ("text", "verdicts"),
    [
        ("But the old dog sang. The shy cat gave the old dog the key. The...", [True, True]),
        ("the old dog gave the shy cat the key.", [False]),
        ("But The old dog sang. But the dog sang. But the old dog met. But the", [False] * 3),
        ("One day, the old dog met the old dog..", [True, False]),
    ],
)
def test_the_grammar_judges_each_finished_sentence(text, verdicts):
    assert fables.grammatical(text) == verdicts


def test_a_folder_called_fables_is_still_the_users():
    Path("fables").mkdir()
    Path("fables/a.txt").write_text("Mine.")
    assert [row["text"] for row in Corpus("fables").rows()] == ["Mine."]


def test_components_are_the_leading_axes_at_their_own_scale():
    rotation = torch.linalg.qr(torch.randn(4, 4)).Q
    x = 3 + (torch.randn(20_000, 4) * torch.tensor([1, 5, 0.1, 2])) @ rotation
    found = latents.components(x, 2)
    reduced = (x - found["mean"]) @ found["axes"]
    assert_close(reduced.std(0), torch.tensor([5.0, 2]), rtol=0.03, atol=0)
    assert reduced.mean(0).abs().max() < 1e-3


def test_a_small_t5_flow_keeps_elfs_units():
    c = config.resolve({"preset": "tiny", "loss": "flow", "encoder": "t5"})
    assert (c.channels, c.noise_scale, c.time_mean, c.decoder_noise) == (64, 2, -1.5, 5)
    assert c.ace_scale == 1


@pytest.mark.hub
def test_a_small_t5_flow_encodes_once_and_then_needs_no_t5(monkeypatch):
    pytest.importorskip("transformers")
    flags = [*small(), *T5_FLOW.split(), "--length=96", "--eval_size=0"]
    train.main([*flags, "--max_steps=4", "--out_dir=whole"])
    train.main([*flags, "--max_steps=2", "--out_dir=run"])
    c, content = loading.read("run")
    run = train.Run(c, content, Corpus("fables"), torch.device("cpu"))
    tokens, mask = run.rows.batch(7, 3, 0)
    stories = fables.stories(11)  # the twelfth is partly held out
    originals = [
        [run.ema.tokenizer.originals[i] for i in row] for row in run.ema.tokenizer.encode(stories)
    ]
    assert originals == pretrained.T5Tokenizer().encode(stories)
    direct = latents.encoder(content, torch.device("cpu"))(tokens, mask)
    assert_close(run.encoder(tokens, mask), direct, rtol=2e-3, atol=1e-3)

    monkeypatch.setattr(pretrained, "load", None)
    train.main(["--resume", "--out_dir=run", "--max_steps=4"])
    assert_close(saved("run")["model"], saved("whole")["model"], rtol=0, atol=0)
    sample.main(["--ckpt=run", "--steps=2", "--out=samples.jsonl"])
    assert len(rows_of("samples.jsonl")) == 4
    tokenizer = loading.load("run").tokenizer
    (ids,) = tokenizer.encode(["Hello,\n wörld 中文!"])
    assert tokenizer.decode(ids) == "Hello, wörld !"
    assert [tokenizer.originals[i] for i in ids].count(vocabulary.T5_UNKNOWN) == 1


def test_the_comparison_is_of_the_same_seeds_and_leaves_the_output_alone(runs, capsys):
    flags = [f"--ckpt={runs['flow']}", "--ace_lambda=20", "--direction_samples=6", "--steps=8"]
    sample.main([*flags, "--compare=False"])
    quiet = capsys.readouterr()
    sample.main(flags)
    compared = capsys.readouterr()
    assert compared.out == quiet.out and "without ACE" not in quiet.err
    sample.main([*flags, "--ace_lambda=0", "--out=plain.jsonl"])
    entropy = np.mean([metrics.entropy(row["text"].split()) for row in rows_of("plain.jsonl")])
    without, _, real = compared.err.splitlines()[-3:]
    assert f"entropy {entropy:.2f}" in without and real.startswith("real text")


@pytest.mark.parametrize("source", ["openwebtext", "openwebtext,xsum", "/gone/away.txt"])
def test_the_comparison_marks_repeats_and_never_downloads_real_text(source, monkeypatch):
    monkeypatch.setattr(corpus, "hub_rows", lambda *_: pytest.fail("a download"))
    plain, steered = ["a b c d e f g h", "a b c d a b c d"], ["i j k l", "m n o p"]
    report = scoring.report(config.Config(data=source), plain, steered)
    assert "a b c d [a b c d]" in report and "m n o p" in report and "Andersen's" in report


@pytest.mark.parametrize("online", [True, False])
def test_with_cuda_the_default_flow_is_the_papers_unless_offline(online, monkeypatch, capsys):
    def download(name):
        assert "download" in capsys.readouterr().err  # announced first
        if not online:
            raise ConnectionError("no network")

    monkeypatch.setattr(runtime, "pick_device", lambda name: torch.device("cuda"))
    monkeypatch.setattr(pretrained, "T5Tokenizer", lambda: None)
    monkeypatch.setattr(pretrained, "download", download)
    chosen = sample.default_checkpoint({"ace_lambda": 2})
    assert ("ELF-B" in chosen, chosen in loading.DEMOS) == (online, not online)
    assert ("falling back" in capsys.readouterr().err) != online
