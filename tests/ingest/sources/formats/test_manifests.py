import json

import numpy as np
import pytest
from PIL import Image

import ingest
from ingest import transforms as T
from tests.support.helpers import SMALL, batch_of, stored

ROWS = [("007.jpg", "007"), ("NA", "NA"), ("sub/é, 1.JPG", "7")]


@pytest.fixture
def folder(samples, tmp_path):
    (tmp_path / "sub").mkdir()
    for (name, _), (data, _) in zip(ROWS, samples, strict=False):
        (tmp_path / name).write_bytes(data)
    return tmp_path


def manifest(folder, text, name="list.csv", **options):
    (folder / name).write_bytes(text.encode(options.pop("saved_as", "utf-8")))
    return ingest.open(folder / name, **options)


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    "before", ["path|label\n", "My photos, 2024|\n|\n File Name |LABEL|\r\n\r\n", "sep=|\n\n", ""]
)
def test_as_spreadsheets_save_it(folder, samples, saved_as, separator, before):
    before += "path|label\n" * before.startswith("sep")
    text = before + "".join(f'"{name}"|{label}\r\n|\n' for name, label in ROWS)
    source = manifest(folder, text.replace("|", separator), saved_as=saved_as)
    assert [source.name(i) for i in range(3)] == [str(folder / name) for name, _ in ROWS]
    assert source.classes == ["007", "7", "NA"]
    assert stored(source) == {"label": [0, 2, 1], "image": [data for data, _ in samples[:3]]}


@pytest.mark.parametrize(
    ("cells", "labels", "classes"),
    [
        (["10", "2"], [10, 2], None),
        (["010", "2"], [0, 1], ["010", "2"]),
        (["1.5", "-2"], [1.5, -2], None),
        (["1,5", "-2"], [1.5, -2], None),
    ],
)
def test_what_a_label_column_holds(folder, cells, labels, classes):
    source = manifest(folder, "path;label\n" + "".join(f"007.jpg;{cell}\n" for cell in cells))
    assert (stored(source)["label"], source.classes) == (labels, classes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path;label\n007.jpg;1.5\n007.jpg;NA", r"line 3: 'label' is 'NA' here, but a number"),
        ("path;label\n007.jpg;1,5\n007.jpg;1.200", r"line 3: 'label' is '1.200' here"),
        ("path;label\n007.jpg;1,500", "thousands or decimals"),
        ("path,label\n007.jpg,a\n\n007.jpg,", "line 4 has no value for 'label'"),
        ("path,label\n007.jpg,a,b", "line 2: 3 cells, but 2 columns"),
        ('path,label\n007.jpg,"a\n007.jpg,b', "line 3"),
        ("path,label\n007.jpg,a\ngone.jpg,b", r"gone\.jpg: No such file"),
        ("left,right\n007.jpg,007.jpg", r"the image could be 'left', 'right'"),
        ("path,label\n", "lists no images"),
        ('{"path": "007.jpg"}\n[', "line 2: not one JSON object"),
    ],
)
def test_mistakes_are_named(folder, text, message):
    with pytest.raises(ingest.SourceError, match=message):
        manifest(folder, text)


def test_another_encoding_must_be_named(folder):
    text = 'path,label\n"sub/é, 1.JPG",é'
    with pytest.raises(ingest.SourceError, match=r"line 2: .*encoding="):
        manifest(folder, text, saved_as="cp1252")
    assert manifest(folder, text, saved_as="cp1252", encoding="cp1252").classes == ["é"]


def test_several_labels_and_passed_columns(folder):
    text = 'id,photo,cat,dog,caption\n007,007.jpg,1,0,"a, ""b""\nc"\nNA,007.jpg,1,1,\n'
    source = manifest(folder, text, label=["cat", "dog"], columns=["id", "caption"])
    batch = batch_of(source, SMALL)
    assert batch["label"].tolist() == [[1, 0], [1, 1]] and batch["label"].dtype == np.float32
    assert batch["id"] == ["007", "NA"] and batch["caption"] == ['a, "b"\nc', ""]


def first_pixel(sample, rng):
    return {**sample, "image": sample["image"][:1, :1]}


def test_json_lines(folder):
    rows = [
        {"file_name": "007.jpg", "label": "007", "score": 1, "tags": ["a"], "box": [1, 2]},
        {"file_name": str(folder / "NA"), "label": "7", "score": 0.5, "box": [3, 4.5]},
    ]
    text = "\n\n".join(map(json.dumps, rows))
    source = manifest(folder, text, "list.jsonl", columns=["score", "tags"])
    recipe = ingest.Recipe(
        [T.CenterCrop(4), T.Map(lambda s, rng: {**s, "n": len(s["tags"] or [])})]
    )
    batch = batch_of(source, recipe)
    assert source.classes == ["007", "7"] and batch["score"].tolist() == [1, 0.5]
    assert batch["tags"] == [["a"], None] and batch["n"].tolist() == [1, 0]
    boxes = batch_of(ingest.open(folder, label="box"), ingest.Recipe([T.Map(first_pixel)]))["label"]
    assert boxes.tolist() == [[1, 2], [3, 4.5]]


def test_splits_share_their_classes(folder):
    manifest(folder, "path,label\n007.jpg,a\n007.jpg,b", "train.csv")
    val = manifest(folder, "path,label\n007.jpg,b", "val.csv")
    assert val.classes == ["a", "b"] and stored(val)["label"] == [1]
    assert stored(ingest.open(folder, split="validation"))["label"] == [1]
    by_column = manifest(folder, "path,label,split\n007.jpg,a,train\nNA,b,Val", split="val")
    assert stored(by_column)["label"] == [1] and by_column.name(0).endswith("NA")


def test_label_maps_move_with_the_image(tmp_path):
    labels = np.random.default_rng(0).integers(0, 200, (12, 16), np.uint8)
    Image.fromarray(labels).save(tmp_path / "map.png")
    Image.fromarray(labels).convert("RGB").save(tmp_path / "a.png")
    source = manifest(tmp_path, "image,mask\n" + "a.png,map.png\n" * 8)
    steps = [T.RandomResizedCrop(9, interpolation="nearest"), T.RandomHorizontalFlip()]
    batch = batch_of(source, ingest.Recipe(steps))
    assert batch["label"].dtype == np.int64
    assert np.array_equal(batch["label"], batch["image"][:, 0])
    Image.fromarray(labels[1:]).save(tmp_path / "map.png")
    with pytest.raises(ingest.SampleError, match=r"a\.png: it is 16×12.*map\.png is 16×11"):
        batch_of(source, SMALL)
