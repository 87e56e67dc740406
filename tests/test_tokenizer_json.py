import json
import unicodedata
from pathlib import Path

import pytest
import tokenizers
from conftest import STORIES, fit, json_tokenizer, letters

import nanodlm
from support import UserError
from support.text import data, spelling, tokenizer_json
from support.text.corpus import Corpus
from support.text.tokenizer import END


def loaded(name, sample=()):
    return tokenizer_json.JsonTokenizer(tokenizer_json.description_of(name, list(sample)))


def test_proteins_that_would_be_unknown_are_refused_with_an_example():
    Path("a.txt").write_text("\n".join(letters(150, "ACDEFGHIKL", seed) for seed in range(40)))
    with pytest.raises(ValueError, match=r"cannot spell '\w+', which becomes ''"):
        fit(f"--tokenizer={json_tokenizer('bert')} --lines", data="a.txt")


def test_characters_that_would_be_dropped_are_refused_in_nll_and_in_a_prompt():
    fit(f"--tokenizer={json_tokenizer('bare')} --max_steps=1 --out_dir=run")
    model = nanodlm.load("run")
    for use in model.nll, lambda text: model.sample(prompt=text):
        with pytest.raises(ValueError, match="cannot spell 'the937ж'"):
            use("the 937Ж")


def test_losing_case_and_accents_gets_one_note(capsys):
    bert = loaded(json_tokenizer("bert"))
    for name in "a.txt", "b.txt":
        Path(name).write_text(f"The Café {name[0]}")
        assert bert.decode(data.tokenise(Corpus(name), bert).stream.tolist()).startswith("the cafe")
    assert capsys.readouterr().err.count("note:") == 1


def edited(change):
    content = json.loads(Path(name := json_tokenizer("gpt2")).read_text())
    change(content)
    Path(name).write_text(json.dumps(content))
    return loaded(name)


def test_dropout_is_turned_off():
    bpe = edited(lambda content: content["model"].update(dropout=0.5))
    assert len({tuple(ids) for ids in bpe.encode([STORIES[0][:200]] * 5)}) == 1


def test_its_own_special_tokens_are_whole_and_the_end_of_text_is_never_read():
    token = {"id": 300, "content": "<|im_start|>", "special": True, "normalized": False}
    token |= dict.fromkeys(["single_word", "lstrip", "rstrip"], False)
    bpe = edited(lambda content: content["added_tokens"].append(token))
    marker, end = bpe.encode(["<|im_start|>", END])
    assert (
        marker == [300] and bpe.eos not in end and bpe.decode(marker + end) == f"<|im_start|>{END}"
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_long_document_gains_no_space_where_it_is_cut(kind, monkeypatch):
    monkeypatch.setattr(data, "PIECE", 37)
    bpe, text = loaded(json_tokenizer(kind)), STORIES[0][:500].strip() + " 第二\n🙂" + "x" * 90
    assert bpe.decode(data.encode_long(bpe, text)) == text


def test_one_of_more_than_65536_tokens_trains():
    words = {f"w{i}": i for i in range(70_000)}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.save("words.json")
    Path("a.txt").write_text(text := " ".join(f"w{i}" for i in range(69_000, 70_000)))
    bpe = loaded("words.json", [text])
    assert data.tokenise(Corpus("a.txt"), bpe).stream.tolist() == list(range(69_000, 70_001))


def test_an_unknown_token_that_is_missing_from_the_vocabulary_gets_one_line():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"one": 0, "two": 1}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save("words.json")
    with pytest.raises(UserError, match="cannot use words.json"):
        fit("--tokenizer=words.json")
    with pytest.raises(UserError, match="add its unknown token"):
        loaded("words.json").encode(["three"])


def test_the_fast_way_to_strip_a_text_is_the_plain_one():
    def plain(text):
        letters = (c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
        return "".join(c for c in letters if unicodedata.category(c)[0] not in "ZC").casefold()

    text = "".join(map(chr, range(0xD800))) + "Straße İ ﬁ\u200d🙂"
    assert spelling.bare(text) == plain(text)
