import bz2
import csv
import gzip
import io
import json
import lzma
import re
import sys
import zipfile
from unittest import mock

import fsspec
import pyarrow.parquet
import pytest
from compression import zstd

from mtf_embed import UsageError
from mtf_embed.data import readers, text_files

PAIRS = [('she said "hi"', "sie sagte „hallo“"), ('"quoted', "café"), ("a\u2028b", "\x0c語")]
CLEAN = "".join(f"{a}\t{b}\n" for a, b in PAIRS)
RECORDS = [{"target": b, "input": a, "id": 1} for a, b in PAIRS]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
WITH_IDS = [("id", "target", "input"), *((7, b, a) for a, b in PAIRS)]


def read(path, encoding="utf-8", names=("input", "target"), **options):
    return [
        example.fields
        for example in readers.read_examples(readers.open_inputs(path, encoding), names, **options)
    ]


def write_csv(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue().encode()


def write_zip(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, text in members.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.tsv"), text)
        archive.writestr(zipfile.ZipInfo("__MACOSX/._a.tsv"), b"\0")
    return file.getvalue()


def write_parquet():
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.tsv", CLEAN.encode()),
        ("crlf.tsv", CLEAN.replace("\n", "\r\n").encode()),
        ("cr.tsv", CLEAN.replace("\n", "\r").encode()),
        ("mark.tsv", CLEAN.encode("utf-8-sig")),
        ("blank.tsv", CLEAN.replace("\n", "\n\n \n\t\n").encode()),
        ("unended.tsv", CLEAN.rstrip("\n").encode()),
        ("sheet.tsv", CLEAN.replace('she said "hi"', '"she said ""hi"""').encode()),
        ("header.tsv", f"Input\tTarget\n{CLEAN}".encode()),
        ("swapped.tsv", "".join(f"{b}\t{a}\n" for a, b in [("input", "target"), *PAIRS]).encode()),
        ("quoted.tsv", re.sub(r"[^\t\n]+", r'"\g<0>"', CLEAN.replace('"', '""')).encode()),
        ("with [brackets].tsv", CLEAN.encode()),
        ("packed.tsv.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("a.tsv.xz", lzma.compress(CLEAN.encode())),
        ("a.tsv.bz2", bz2.compress(CLEAN.encode())),
        ("a.tsv.zst", zstd.compress(CLEAN.encode())),
        ("a.zip", write_zip(b=CLEAN.partition("\n")[2], a=CLEAN.partition("\n")[0])),
        ("plain.csv", write_csv(PAIRS)),
        ("semicolons.CSV", write_csv(PAIRS, delimiter=";")),
        ("columns.csv", write_csv(WITH_IDS, quoting=csv.QUOTE_ALL)),
        ("title.csv", write_csv([("My report", "", ""), (), *WITH_IDS], delimiter=";")),
        ("columns.tsv", "".join(f"{i}\t{b}\t{a}\n" for i, b, a in WITH_IDS).encode()),
        ("rows.parquet", write_parquet()),
        ("array.json", json.dumps(RECORDS, indent=2).encode()),
        ("rows.jsonl", JSON_LINES.encode()),
        ("rows.jsonl.gz", gzip.compress(JSON_LINES.encode("utf-8-sig"), mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_file_variant_equals_the_canonical_file(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == PAIRS


def test_quoted_speech_keeps_its_quotes(tmp_path):
    (tmp_path / "a.tsv").write_text('"Hi."\t"Hallo."\nyes\tja\n')
    assert read(tmp_path / "a.tsv") == [('"Hi."', '"Hallo."'), ("yes", "ja")]


def test_lone_carriage_return_does_not_end_a_line(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"the boat\nis\rred\nthe red boat\n")
    assert read(tmp_path / "a.txt", names=["text"]) == [
        ("the boat",),
        ("is\rred",),
        ("the red boat",),
    ]


def test_text_column_is_taken_from_a_table(tmp_path):
    (tmp_path / "a.csv").write_bytes(write_csv([("id", "Text"), (1, "one, two\nthree")]))
    (tmp_path / "a.tsv").write_text("id\ttext\n1\tone\n")
    assert read([tmp_path / "a.csv", tmp_path / "a.tsv"], names=["text"]) == [
        ("one, two\nthree",),
        ("one",),
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "a, b\nc\n"),
        ("a.tsv", "a, b\tx\nc\ty\n"),
        ("a.tsv", "target\tinput\nx\ta, b\ny\tc\n"),
        ("a.csv", '"a, b",x\nc,y\n'),
        ("a.csv", '"a, b"\nc\n'),
    ],
)
def test_prompts_are_the_input_column(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    assert read(tmp_path / name, names=["input"], is_input_column=True) == [("a, b",), ("c",)]


def test_list_directory_and_recursive_pattern_read_every_file(tmp_path):
    paths = [tmp_path / name for name in ("a.txt", "x/b.txt", "x/y/c.txt", "x/.DS_Store")]
    paths[2].parent.mkdir(parents=True)
    for path in paths:
        path.write_text(path.stem)
    for given in paths[:3], tmp_path, tmp_path / "**/*.txt":
        assert read(given, names=["text"]) == [("a",), ("b",), ("c",)]


def test_url_goes_to_the_file_system_of_its_scheme():
    fsspec.filesystem("memory").pipe("/corpus/a.tsv.gz", gzip.compress(CLEAN.encode()))
    assert read("memory://corpus/*.gz") == PAIRS
    with pytest.raises(UsageError, match="Install s3fs"), mock.patch.dict(sys.modules, s3fs=None):
        read("s3://bucket/a.txt")


def test_pattern_reads_its_files_in_order_also_from_a_url(tmp_path):
    for name in "b", "a", "c":
        (tmp_path / f"{name}.txt").write_text(name)
    for pattern in tmp_path / "*.txt", f"file://{tmp_path}/*.txt":
        assert read(pattern, names=["text"]) == [("a",), ("b",), ("c",)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", b"a\tb\nno tab\n", r"a.tsv, line 2: expected 2 column.*found 1"),
        ("a.tsv", b"a\tb\n\na\tb\tc\n", r"a.tsv, line 3: expected 2 column.*found 3"),
        ("a.tsv", "a\tb\ncafé\tb\n".encode("latin-1"), r"a.tsv, line 2: .*Set encoding"),
        ("a.tsv", b"My report\t\na\tb\n", r"a.tsv, line 1: .* title"),
        ("a.tsv", "a\tb\n".encode("utf-16-le"), r"line 1: .*Set encoding"),
        ("a.tsv.gz", gzip.compress(b"a\tb\n" * 99, mtime=0)[:-12], r"Can't read .*a.tsv.gz"),
        ("a.jsonl", b'{"input": "a", "targt": "b"}', r"line 1: .*'target'.*'targt'"),
        ("a.jsonl", b'{"input": "a", "target": null}', r"line 1: .*'target' is not text"),
        ("a.json", b'{\n"input": "a"}', r"line 1: expected a JSON array, or one JSON object"),
        ("a.json", b'[{"input": "a"}]', r"item 1: .*'target'"),
        ("a.csv", b'a,b\n"c,d\ne,f\n', r"line 2: not valid CSV"),
        ("a.csv", b"id,en,de\n1,a,b\n", r"line 1: .* header row can name .* input, target"),
        ("a.csv", b"id,target\n1,b\n", r"line 1: the header must name all of input, target"),
        ("a.parquet", b"text", r"Can't read .*a.parquet"),
        ("a.tsv.xz", b"text", r"Can't read .*a.tsv.xz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_is_refused_with_its_line(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_named_encoding_is_used(encoding, tmp_path):
    (tmp_path / "a.tsv").write_text("café\tthé", encoding)
    assert read(tmp_path / "a.tsv", encoding) == [("café", "thé")]


def test_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE_CHARACTERS", 100)
    (tmp_path / "a.txt").write_text("ok\n" + "x" * 101)
    with pytest.raises(UsageError, match="line 2: over 100 characters"):
        read(tmp_path / "a.txt", names=["text"])
