import os
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

import ingest
from tests.support.helpers import SMALL, render


def make(root, *paths):
    for path in map(root.joinpath, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(path, "PNG")
    return root


def listing(source, root):
    names = [os.path.relpath(source.name(i), root) for i in range(len(source))]
    located = source.catalog.locate(np.arange(len(source)))
    if "label" not in located.column_names:
        return names
    return list(zip(names, located["label"].to_pylist(), strict=True))


def test_matches_torchvision_on_real_folders(data):
    from torchvision.datasets import ImageFolder

    reference = ImageFolder(data / "imagenet" / "train")
    source = ingest.open(data / "imagenet", split="train")
    assert source.classes == reference.classes
    assert listing(source, "/") == [(os.path.relpath(p, "/"), y) for p, y in reference.samples]


def test_classes_and_files_are_in_byte_order_and_empty_classes_count(tmp_path):
    make(tmp_path, "b/2.jpg", "b/10.jpg", "b/deep/1.png", "Z/x.JPEG", "é/y.PnG")
    (tmp_path / "a").mkdir()
    source = ingest.open(tmp_path)
    assert source.classes == ["Z", "a", "b", "é"]
    expected = [
        ("Z/x.JPEG", 0),
        ("b/10.jpg", 2),
        ("b/2.jpg", 2),
        ("b/deep/1.png", 2),
        ("é/y.PnG", 3),
    ]
    assert listing(source, tmp_path) == expected


def test_clutter_is_ignored_and_counted(tmp_path):
    make(tmp_path, "a/1.jpg", "a/._1.jpg", ".cache/2.jpg", "__MACOSX/a/1.jpg", "a/.git/3.jpg")
    make(tmp_path, "a/Thumbs.db", "labels.csv")
    (tmp_path / "a/jpg").write_text("A name that is only an ending.")
    source = ingest.open(tmp_path)
    assert (source.classes, listing(source, tmp_path)) == (["a"], [("a/1.jpg", 0)])
    assert source.ignored == {"hidden": 4, "not an image": 3}


def test_flat_folder_has_no_labels(tmp_path):
    source = ingest.open(make(tmp_path, "b.png", "a.jpg", "notes/readme.txt"))
    assert (source.classes, listing(source, tmp_path)) == (None, ["a.jpg", "b.png"])


def test_images_beside_class_folders_are_ambiguous(tmp_path):
    make(tmp_path, "a/1.jpg", "stray.jpg")
    with pytest.raises(ingest.SourceError, match=r"stray\.jpg.*format="):
        ingest.open(tmp_path)
    assert listing(ingest.open(tmp_path, format="class_folders"), tmp_path) == [("a/1.jpg", 0)]
    assert listing(ingest.open(tmp_path, format="images"), tmp_path) == ["a/1.jpg", "stray.jpg"]


@pytest.mark.parametrize(("first", "second"), [("train", "val"), ("Train", "TEST"), ("one", "two")])
def test_sibling_splits_share_one_class_map(tmp_path, first, second):
    make(tmp_path, f"{first}/b/1.jpg", f"{first}/c/1.jpg", f"{second}/a/1.jpg", f"{second}/c/1.jpg")
    make(tmp_path, "runs/first/sample.png")
    sources = [ingest.open(tmp_path, split=name.lower()) for name in (first, second)]
    assert [source.classes for source in sources] == [["a", "b", "c"]] * 2
    assert [label for _, label in listing(sources[1], tmp_path)] == [0, 2]


def test_a_splits_own_folder_and_an_unusual_split_keep_the_labels(tmp_path):
    make(tmp_path, "train/b/1.jpg", "train/c/1.jpg", "validation/c/1.jpg", "holdout/a/1.jpg")
    assert ingest.open(tmp_path / "validation").classes == ["b", "c"]
    assert ingest.open(tmp_path, split="val").classes == ["b", "c"]
    assert ingest.open(tmp_path, split="holdout").classes == ["b", "c", "a"]


def test_a_root_of_splits_is_not_taken_for_classes(tmp_path):
    with pytest.raises(ingest.SourceError, match=r"'train', 'val'.*split="):
        ingest.open(make(tmp_path / "splits", "train/a/1.jpg", "val/a/1.jpg"))
    assert ingest.open(make(tmp_path / "vehicles", "bus/1.jpg", "train/1.jpg")).classes == [
        "bus",
        "train",
    ]


def test_given_classes_set_the_labels(tmp_path):
    make(tmp_path, "a/1.jpg", "b/1.jpg")
    source = ingest.open(tmp_path, classes=["x", "b", "a"])
    assert listing(source, tmp_path) == [("a/1.jpg", 2), ("b/1.jpg", 1)]
    with pytest.raises(ingest.ConfigError, match="'b'"):
        ingest.open(tmp_path, classes=["a"])


def test_mistakes_name_the_place(tmp_path):
    make(tmp_path, "train/a/1.jpg", "empty/notes.txt", "loop/a/1.jpg", "broken/a/1.jpg")
    (tmp_path / "loop/a/again").symlink_to(tmp_path / "loop/a")
    (tmp_path / "broken/b").symlink_to(tmp_path / "gone")
    for location, split, message in [
        ("missing", None, "missing"),
        ("", "val", "no split 'val'.*'train'"),
        ("empty", None, "empty holds no images"),
        ("empty/notes.txt", None, r"notes\.txt"),
        ("loop", None, "again links to a folder that contains it"),
        ("broken", None, "broken/b is a broken link"),
    ]:
        with pytest.raises(ingest.SourceError, match=message):
            ingest.open(tmp_path / location, split=split)
    for options in ({"format": "zip"}, {"fold": 1}, {"columns": ["a"]}, {"classes": "ab"}):
        with pytest.raises(ingest.ConfigError):
            ingest.open(tmp_path / "train", **options)


def test_any_file_name_loads(tmp_path):
    names = ["a/ sp ace,'\"#%20?.jpg", "a/line\nbreak.jpg", os.fsdecode(b"a/latin\xe9.jpg")]
    source = ingest.open(make(tmp_path, *names))
    assert {name for name, _ in listing(source, tmp_path)} == set(names)
    assert len(render(source, SMALL)) == 3


def test_select_renumbers_and_pickles(source):
    chosen = pickle.loads(pickle.dumps(source.select(range(90, 100)).select([9, 0])))
    assert [chosen.name(i) for i in range(len(chosen))] == [source.name(99), source.name(90)]
    for ids in ([-1], [100], [0.5], [True, False]):
        with pytest.raises(ingest.ConfigError):
            source.select(ids)
    with pytest.raises(IndexError, match="filler"):
        source.name(-1)


def test_a_moved_dataset_is_the_same_source_and_a_renamed_file_is_not(photos, source, tmp_path):
    state = ingest.Loader(source, SMALL, batch_size=4).state_dict()
    moved = shutil.copytree(photos, tmp_path / "moved")
    ingest.Loader(ingest.open(moved), SMALL, batch_size=4).load_state_dict(state)
    (moved / "class0/000.jpg").rename(moved / "class0/new.jpg")
    with pytest.raises(ingest.ConfigError, match="other names or labels"):
        ingest.Loader(ingest.open(moved), SMALL, batch_size=4).load_state_dict(state)
