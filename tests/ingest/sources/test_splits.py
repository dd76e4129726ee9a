"""Splits that are given row by row are never joined unless the user asks for it."""

import io
import json

import pyarrow as pa
import pyarrow.feather
import pytest

import ingest
from tests.support.layouts import labels_of, parquet, png, tar, write
from tests.support.writers import example, write_mds


def table(root, ending, column, splits, stem="list", first=0):
    """Row n has the label n."""
    labels = [*range(first, first + len(splits))]
    paths = [f"{label}.png" for label in labels]
    rows = [*zip(paths, labels, splits, strict=True)]
    in_arrow = {"image": [png()] * len(splits), "label": labels, column: splits}
    if ending == "csv":
        data = f"path,label,{column}\n" + "".join(f"{p},{n},{s}\n" for p, n, s in rows)
    elif ending == "jsonl":
        data = "\n".join(json.dumps({"path": p, "label": n, column: s}) for p, n, s in rows)
    elif ending == "parquet":
        data = parquet(in_arrow)
    else:
        pyarrow.feather.write_feather(pa.table(in_arrow), buffer := io.BytesIO())
        data = buffer.getvalue()
    images = paths if ending in ("csv", "jsonl") else []
    return write(root, *images, {f"{stem}.{ending}": data}) / f"{stem}.{ending}"


ENDINGS = ["csv", "jsonl", "parquet", "arrow"]


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    ("column", "splits", "first", "second"),
    [
        ("split", ["train", "test", "train"], "train", "test"),
        ("Subset", ["Training", "validation", "train"], "training", "validation"),
        ("is_valid", [False, True, False], "train", "val"),
        ("fold", ["train", "val", "train"], "train", "val"),
        ("split", ["query", "gallery", "query"], "query", "gallery"),
        ("partition", [0, 2, 0], "0", "2"),
    ],
)
def test_a_column_of_splits(tmp_path, ending, column, splits, first, second):
    for location in table(tmp_path, ending, column, splits), tmp_path:
        with pytest.raises(ingest.SourceError, match=r"holds the splits.*split='all'"):
            ingest.open(location)
        assert {*ingest.splits(location)} == {first, second}
        found = [labels_of(ingest.open(location, split=s)) for s in (first, second, "all")]
        assert found == [[0, 2], [1], [0, 1, 2]]


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    ("column", "values"),
    [("split", ["train", "Train"]), ("fold", [0, 1]), ("type", ["bus", "train"])],
)
def test_columns_that_part_nothing(tmp_path, ending, column, values):
    assert len(ingest.open(table(tmp_path, ending, column, values))) == 2


def test_a_column_of_any_name_in_a_manifest(tmp_path):
    path = table(tmp_path, "csv", "purpose", ["train"] * 30 + ["test"])
    with pytest.raises(ingest.SourceError, match="'test', 'train'"):
        ingest.open(path)
    assert labels_of(ingest.open(path, split="test")) == [30]


def test_classes_that_are_called_like_splits(tmp_path):
    write(tmp_path, "0.png", {"a.csv": "path,label\n0.png,train\n0.png,test"})
    assert labels_of(ingest.open(tmp_path / "a.csv")) == ["train", "test"]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_file_of_training_that_holds_validation_too(tmp_path, ending):
    table(tmp_path, ending, "is_valid", [False, True, False], "train")
    table(tmp_path, ending, "note", ["x"], "test", 3)
    assert {*ingest.splits(tmp_path)} == {"train", "val", "test"}
    found = [labels_of(ingest.open(tmp_path, split=split)) for split in ("train", "val", "test")]
    assert found == [[0, 2], [1], [3]]
    table(tmp_path, ending, "note", ["x"], "val", 4)
    with pytest.raises(ingest.SourceError, match="'val', which also has a file of its own"):
        ingest.open(tmp_path, split="train")


def test_rows_whose_images_lie_in_the_folders_of_splits(tmp_path):
    root = write(tmp_path / "test", "train/0.png", "val/1.png")
    text = f"path,label\n{root}/train/0.png,0\n{root}/val/1.png,1"
    write(root, {"list.csv": text, "train.csv": text})
    with pytest.raises(ingest.SourceError, match="holds the splits 'train', 'val'"):
        ingest.open(write(tmp_path, {"list.csv": text}) / "list.csv")
    assert labels_of(ingest.open(tmp_path / "list.csv", split="val")) == [1]
    assert labels_of(ingest.open(root / "train.csv")) == [0, 1]


@pytest.mark.parametrize("ending", ["csv", "parquet"])
@pytest.mark.parametrize("odd", ["", "trian", "**train**"])
def test_a_row_whose_split_is_missing_or_misspelt(tmp_path, ending, odd):
    path = table(tmp_path, ending, "split", ["train", odd, "trainval", "eval"])
    with pytest.raises(ingest.SourceError, match=r"(line 3|#1)'.*allow_incomplete=True"):
        ingest.open(path, split="train")
    source = ingest.open(path, split="train", allow_incomplete=True)
    assert (labels_of(source), [*source.ignored.values()]) == ([0], [1])


@pytest.mark.parametrize("format", ["json in tar", "member of tar", "mds", "tfrecord"])
def test_a_field_of_records(tmp_path, format):
    rows = [*enumerate(["train", "test", "train"])]
    if format == "mds":
        records = ({"image": png(), "label": n, "split": split} for n, split in rows)
        write_mds(tmp_path, records, {"image": "bytes", "label": "int", "split": "str"})
    elif format == "tfrecord":
        import tensorflow as tf

        with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
            for n, split in rows:
                writer.write(example(image=png(), label=n, split=split.encode()))
    else:
        members = {}
        for n, split in rows:
            members |= {f"{n}.png": png(), f"{n}.cls": b"%d" % n}
            if format == "json in tar":
                members[f"{n}.json"] = json.dumps({"split": split}).encode()
            else:
                members[f"{n}.split"] = split.encode()
        write(tmp_path, {"a.tar": tar(members)})
    with pytest.raises(ingest.SourceError, match="holds the splits 'test', 'train'"):
        ingest.open(tmp_path)
    assert {*ingest.splits(tmp_path)} == {"train", "test"}
    found = [labels_of(ingest.open(tmp_path, split=split)) for split in ("train", "test", "all")]
    assert found == [[0, 2], [1], [0, 1, 2]]


def test_the_items_of_a_list_or_a_hugging_face_dataset():
    import datasets

    splits = ["train", "test", "train"]
    items = [{"image": png(), "label": n, "split": split} for n, split in enumerate(splits)]
    for dataset in items, datasets.Dataset.from_list(items):
        with pytest.raises(ingest.SourceError, match="holds the splits"):
            ingest.open(dataset)
        assert ingest.open(dataset, split="train").labels.tolist() == [0, 2]
        assert len(ingest.open(dataset, split="all")) == 3
