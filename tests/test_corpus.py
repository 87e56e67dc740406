import gzip
from pathlib import Path

import pytest
from conftest import STORIES, texts_of, write

from support.text import corpus
from support.text.corpus import Corpus


def test_several_sources_each_have_their_column_and_lines_may_be_records():
    write("a.jsonl", [{"body": "one"}])
    write("b.jsonl", [{"text": "two"}])
    Path("c.txt").write_text("three\nfour")
    assert texts_of("a.jsonl,b.jsonl", "body,text") == ["one", "two"]
    assert texts_of("c.txt") == ["three\nfour"] and texts_of("c.txt", "text", True) == [
        "three",
        "four",
    ]


def test_the_key_follows_the_content_and_not_the_name():
    for name, text in ("a.txt", "one"), ("b.txt", "one"), ("c.txt", "two"):
        Path(name).write_text(text)
    assert Corpus("a.txt").key() == Corpus("b.txt").key() != Corpus("c.txt").key()


def test_a_compressed_file_is_read_unless_it_is_cut_short():
    Path("a.txt.gz").write_bytes(packed := gzip.compress(STORIES[0].encode()))
    assert texts_of("a.txt.gz") == [STORIES[0].strip()]
    Path("a.txt.gz").write_bytes(packed[:-99])
    with pytest.raises(OSError, match="cannot read a.txt.gz"):
        texts_of("a.txt.gz")


def test_a_folder_called_fables_is_still_the_users():
    Path("fables").mkdir()
    Path("fables/a.txt").write_text("mine")
    assert texts_of(corpus.absolute("fables")) == ["mine"]


def test_leaving_out_a_folder_looks_at_each_file_once(monkeypatch):
    Path("a").mkdir()
    for number in range(40):
        Path(f"a/{number}.txt").write_text("text")
    left_out, calls, real = Corpus("a").files[:20], [], corpus.identity
    monkeypatch.setattr(corpus, "identity", lambda path: calls.append(path) or real(path))
    assert len(Corpus("a", without=left_out).files) == 20 and len(calls) == 60
