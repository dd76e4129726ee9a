"""Manifests as people write them: every row is found, or its line is named."""

import csv
import io
import json
import random

import pytest

import ingest
from ingest.sources.formats.manifest import json_rows, text_rows
from tests.support.helpers import stored
from tests.support.layouts import labels_of, names_of, write

FILES = ["photos/cat/a 1.jpg", "photos/dog/bé.png"]


@pytest.fixture
def opened(tmp_path):
    write(tmp_path, *FILES)

    def open_text(text, name="list.csv", **options):
        return ingest.open(write(tmp_path, {name: text}) / name, **options)

    return open_text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "path,label\nphotos\\cat\\a 1.jpg,0\n.\\photos\\dog\\bé.png,1"),
        ("a.csv", "path,label\nC:\\Me\\photos\\cat\\a 1.jpg,0\nC:\\Me\\photos\\dog\\bé.png,1"),
        ("a.csv", "path,label\n/kaggle/photos/cat/a 1.jpg,0\n/kaggle/photos/dog/bé.png,1"),
        ("a.csv", "path,label\nPhotos/Cat/A 1.JPG,0\nphotos/dog/be\u0301.png,1"),
        ("a.csv", "id,label\na 1,0\nbé,1"),
        ("a.csv", "image_id,target\ncat/a 1,0\ndog/bé,1"),
        ("a.csv", "path,label\n{0},0\npath,label\n{1},1\n\x1a"),
        ("a.csv", "path,label\r{0},0\r{1},1\r"),
        ("a.tsv", 'path\tlabel\tnote\n{0}\t0\t"open\n{1}\t1\t5"\n'),
        ("lists/a.txt", "{0} 0\n{1} 1\n"),
        ("A.TXT", "/{0} 0\r\n\r\n/{1}  1"),
        ("a.json", '[\n{{"file": "{0}",\n"label": 0}},\n{{"file": "{1}", "label": 1}}\n]\n'),
        ("a.jsonl", '{{"file": "{0}", "label": 0}}\n{{"file": "{1}", "label": "1"}}'),
    ],
)
def test_ways_to_write_two_rows(opened, tmp_path, name, text):
    source = opened(text.format(*FILES), name)
    assert (names_of(source, tmp_path), labels_of(source)) == (FILES, [0, 1])


def test_a_markdown_fence_is_refused_with_its_line(opened):
    with pytest.raises(ingest.SourceError, match="line 5"):
        opened(f"```csv\npath,label\n{FILES[0]},0\n{FILES[1]},1\n```\n")


def test_a_name_that_fits_two_files(opened, tmp_path):
    write(tmp_path, "copies/a 1.jpg")
    with pytest.raises(ingest.SourceError, match=r"line 2: 'a 1' could be .*root="):
        opened("id,label\na 1,0")
    assert names_of(opened("id,label\na 1,0", root=tmp_path / "photos"), tmp_path) == FILES[:1]


def test_no_other_folder_stands_in_for_a_lost_file(opened):
    with pytest.raises(ingest.SourceError, match=r"line 3: cannot read .*cat/bé\.png"):
        opened(f"path,label\n{FILES[0]},0\nphotos/cat/bé.png,1")


def rows(header, *cells):
    return f"path;{header}\n" + "".join(f"{FILES[0]};{cell}\n" for cell in cells)


@pytest.mark.parametrize(
    ("cells", "options", "labels", "classes"),
    [
        (["b a", "", "b"], {"tags": " "}, [[1, 1], [0, 0], [0, 1]], ["a", "b"]),
        (["10|2", "2"], {"tags": "|"}, [[1, 1], [1, 0]], ["2", "10"]),
        (["0 2", "1"], {"tags": " ", "classes": [*"xyz"]}, [[1, 0, 1], [0, 1, 0]], [*"xyz"]),
        (["['a', 'b']", "[]"], {}, [[1, 1], [0, 0]], ["a", "b"]),
        (["[1, 0.5]", "[0. 2.]"], {}, [[1, 0.5], [0, 2]], None),
        (["1.200,5", "2,25", "3"], {}, [1200.5, 2.25, 3], None),
        (["1.0", "0.0"], {"classes": ["x", "y"]}, ["y", "x"], ["x", "y"]),
    ],
)
def test_what_a_cell_may_hold(opened, cells, options, labels, classes):
    source = opened(rows("label", *cells), **options)
    assert (labels_of(source), source.classes) == (labels, classes)


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("split", ["train", "val", "Validation", " VAL. "]),
        ("Subset", ["test", "valid", "valid", "valid"]),
        ("is_valid", ["False", "True", "1", "yes"]),
    ],
)
def test_a_split_for_each_row(opened, column, cells):
    text = rows(f"label;{column}", *(f"{n};{cell}" for n, cell in zip("abcd", cells, strict=True)))
    assert stored(opened(text, split="val"))["label"] == [1, 2, 3]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (json.dumps({"path": FILES[0], "label": "12"}), {}, "are text, so they are class names"),
        (json.dumps({"path": FILES[0], "label": 12.0}), {}, "labels are float32"),
    ],
)
def test_doubts_are_reported(opened, caplog, text, options, message):
    opened(text, **options)
    assert message in caplog.text


def test_a_split_without_labels_beside_one_with(opened):
    text = rows("label;split", "a;train", "b;train", ";test")
    assert labels_of(opened(text, split="train")) == ["a", "b"]
    assert "label" not in stored(opened(text, split="test"))


@pytest.mark.parametrize("seed", range(6))
def test_any_text_comes_back_across_the_pieces_of_reading(opened, monkeypatch, seed):
    monkeypatch.setattr(json_rows, "_STEP", 64)
    monkeypatch.setattr(text_rows, "_CELLS_AT_ONCE", 16)
    rng = random.Random(seed)
    notes = ["x" + "".join(rng.choices("a é,;\"'\n[]{}\\", k=rng.randrange(40))) for _ in range(99)]
    table = [{"path": rng.choice(FILES), "label": n, "note": note} for n, note in enumerate(notes)]
    writer = csv.DictWriter(text := io.StringIO(), [*table[0]], delimiter=",;"[seed % 2])
    writer.writeheader()
    writer.writerows(table)
    lines = "\r\n".join(map(json.dumps, table))
    for written in text.getvalue(), json.dumps(table, indent=seed or None), lines:
        found = stored(opened(written.encode(["utf-8", "utf-16"][seed % 2]), columns=["note"]))
        assert (found["note"], found["label"]) == (notes, [*range(99)])
    with pytest.raises(ingest.SourceError, match="line 99: not one JSON object"):
        opened(lines[:-1])


def test_a_wrong_byte_far_into_the_file(opened):
    with pytest.raises(ingest.SourceError, match=r"line 5002: .*encoding="):
        opened(rows("label", *["a"] * 5000).encode() + b"x.jpg;\xe9\n" + b"y.jpg;a\n" * 5000)


def test_files_that_hold_no_rows_or_no_json(opened):
    with pytest.raises(ingest.SourceError, match=r"list\.csv is empty"):
        opened("\n")
    with pytest.raises(ingest.SourceError, match="line 1: not one JSON object"):
        opened("// notes\n" + json.dumps({"path": FILES[0], "label": 1}), "a.jsonl")
