import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import fit, texts_of

import export
import sample
from support.text.corpus import Corpus
from support.text.tokenizer import END

TEXTS = ["Первая сказка, 第二个故事 🙂 and on it goes.", 'She said, "no; never" twice.']


def save(path, texts=TEXTS, column="text", newline="\n", encoding="utf-8", gap=""):
    path = Path(path)
    path.parent.mkdir(exist_ok=True, parents=True)
    if path.suffix.lower() == ".parquet":
        pq.write_table(pa.table({"id": range(len(texts)), column: texts}), path)
        return path
    with path.open("w", encoding=encoding, newline=newline) as file:
        file.write(gap)
        if path.suffix.lower() == ".csv":
            rows = [[column, "id"], *([text, 1] for text in texts)]
            csv.writer(file, lineterminator="\n" + gap).writerows(rows)
        elif path.suffix.lower() == ".jsonl":
            file.writelines(json.dumps({column: t}, ensure_ascii=False) + "\n" + gap for t in texts)
        else:
            file.write("\n".join(texts) + gap)
    return path


@pytest.mark.parametrize("suffix", [".txt", ".jsonl", ".csv", ".parquet"])
def test_a_file_as_people_save_it_reads_as_a_clean_one(suffix):
    messy = save(
        f"mes données/é t{suffix.upper()}", newline="\r\n", encoding="utf-8-sig", gap="\n \n"
    )
    for source in save(f"clean{suffix}"), messy, messy.parent:
        assert texts_of(source) == (["\n".join(TEXTS)] if suffix == ".txt" else TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "id;Text\n1,5;one, two\n;\n", ["one, two"]),
        ("a.csv", "sep=;\r\nid;text\r\n1;one, two\r\n", ["one, two"]),
        ("a.csv", "text\none; two\n", ["one; two"]),
        ("a.tsv", 'id\ttext\n1\t"One," he said\n', ['"One," he said']),
        ("a.tsv", 'id\ttext\n1\t"""One,"" he said"\n', ['"One," he said']),
        ("a.tsv", '"id"\t"text"\n1\t"One"\n', ["One"]),
        ("a.json", '["one", {"text": "two"}]', ["one", "two"]),
        ("a.json", '{"text": "one"}\n{"text": "two"}\n', ["one", "two"]),
        ("a.fasta", ";note\n>first one\nMKV\nLLA\n\n>second\r\nGG\r\n", ["MKVLLA", "GG"]),
        ("a.txt", f"one{END}two\n{END}", ["one", "two", ""]),
        ("a.txt", "x" * (2**16 - 5) + f"{END}two", ["x" * (2**16 - 5), "two"]),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_each_kind_of_file_gives_its_documents(name, content, expected):
    Path(name).write_bytes(content.encode())
    assert texts_of(name) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "ok\ncafé".encode("cp1252"), "a.txt, line 2 is not UTF-8.*save"),
        ("a.txt", "text".encode("utf-16"), "a.txt, line 1 is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3.*one JSON object"),
        ("a.jsonl", b'{"body": "a"}', "line 1 has no 'text', only .'body'.*--text_column"),
        ("a.jsonl", b'{"text": ["a", "b"]}', "line 1 has a list"),
        ("a.tsv", b'text\n"Hamlet"\n', "whether its quotes are text"),
        ("a.jsonl", b'[\n{"text": "a"}\n]', "holds a JSON array.*rename it to .json"),
        ("a.csv", b"text,id\none, two,3\n", "line 2: it has 3 cells, not 2.*quote"),
        ("a.csv", b'text\n"never closed\nmore\n', "a.csv, line 3"),
        ("a.csv", b"text,text\na,b\n", "names a column twice"),
        ("a.tsv", b'text\n"one\ntwo"\n', "whether its quotes are text"),
        ("a.parquet", b"PAR1 and no more", "not whole parquet"),
    ],
)
def test_a_bad_file_is_named_with_the_place_and_the_remedy(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        texts_of(name)


def test_a_folder_gives_each_text_once_and_none_of_our_output(capsys):
    fit("--max_steps=1 --out_dir=run")
    Path("out/samples.jsonl").write_text('{"text": "a sample"}')
    sample.main(["--ckpt=run", "--steps=2", "--out=samples.jsonl"])
    export.main(["--ckpt=run", "--out=shared"])
    Path("notes.docx").write_text("left out")
    Path("again").symlink_to(".")
    assert Corpus(".").files == [Path("stories.jsonl")] and "notes.docx" in capsys.readouterr().err
    assert Corpus("out").files == [Path("out/samples.jsonl")]  # asked for by name


def test_a_pair_is_the_same_in_every_format():
    expected = [("a", "2.5"), ("b", ""), ("c", "0.1")]
    Path("a.csv").write_text("q,a\na,2.5\nb,\nc,0.1\n")
    Path("spaced.csv").write_text("q, a\na, 2.5\nb, \nc, 0.1\n")
    Path("a.json").write_text('[{"q":"a","a":2.5}, {"q":"b","a":NaN}, {"q":"c","a":0.1}]')
    numbers = pa.array([2.5, None, 0.1], pa.float32())
    pq.write_table(pa.table({"q": ["a", "b", "c"], "a": numbers}), "a.parquet")
    for name in "a.csv", "spaced.csv", "a.json", "a.parquet":
        assert list(Corpus(name, "a", source_column="q").pairs()) == expected

    Path("set").mkdir()
    Path("set/README.md").write_text("About these pairs")
    rows = '{"q": true, "a": 2.50}', '{"q": " x\\r\\ny ", "a": "\\n    pass\\r\\n"}'
    Path("set/a.jsonl").write_text("\n".join(rows))
    read = list(Corpus("set", "a", source_column="q").pairs())
    assert read == [("true", "2.50"), ("x\ny", "    pass")]
    with pytest.raises(ValueError, match="would both be the column"):
        list(Corpus("set", "Q", source_column="q").pairs())
