"""Sources of images with label maps, and filtering them."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ingest
from ingest.sources.formats.segmentation import ade20k
from tests.support.helpers import batch_of
from tests.support.writers import write_mds

AS_STORED = ingest.Recipe([], layout="channels_last")


@pytest.fixture
def root(data):
    return data / "ade20k/ADEChallengeData2016"


@pytest.fixture
def copy(root, tmp_path):
    copied = shutil.copytree(root, tmp_path / root.name, copy_function=shutil.copyfile)
    for folder in (copied, *filter(Path.is_dir, copied.rglob("*"))):
        folder.chmod(0o755)
    return copied


def stems(source):
    return [Path(source.name(i)).stem for i in range(len(source))]


def write_pair(folder, stem, labels, image=None):
    for kind, picture in (("images", image or labels.convert("RGB")), ("masks", labels)):
        (folder / kind).mkdir(exist_ok=True)
        picture.save(folder / kind / f"{stem}.png")


def test_the_layout_from_its_root_or_parent(root):
    for location, split in ((root, "val"), (root.parent, "Validation")):
        source = ingest.open(location, split=split)
        assert stems(source) == sorted(path.stem for path in root.glob("images/validation/*"))
    assert len(source.classes) == 151 and source.classes[129] == "lake"
    assert all(source.classes[label] == name for name, label in ade20k.OUTDOOR.items())
    with pytest.raises(ingest.SourceError, match="choose one with split="):
        ingest.open(root)


def test_a_split_without_labels_gives_images_alone(copy):
    shutil.copytree(copy / "images/training", copy / "images/testing")
    batch = batch_of(ingest.open(copy, split="test"), ingest.recipes.ade20k(final_size=32))
    assert batch.keys() == {"image", "index", "mask"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("images/training/lone.JPG", r"no label map in .* for .*lone\.JPG"),
        ("annotations/training/lone.png", r"no image in .* for .*lone\.png"),
        ("images/training/{}.png", "have one stem"),
    ],
)
def test_an_unpaired_file_is_named(copy, change, message):
    (copy / change.format(stems(ingest.open(copy, split="train"))[0])).write_bytes(b"")
    with pytest.raises(ingest.SourceError, match=message):
        ingest.open(copy, split="train")


def test_any_two_folders(root, tmp_path):
    shutil.copytree(root / "images/training", tmp_path / "photos/deep")
    shutil.copytree(root / "annotations/training", tmp_path / "truth/deep")
    source = ingest.open(tmp_path / "photos", label_maps=tmp_path / "truth")
    expected = Image.open(root / f"annotations/training/{stems(source)[2]}.png")
    assert np.array_equal(batch_of(source, AS_STORED, [2])["label"][0], expected)


def test_classes_that_happen_to_be_called_images_and_masks(photos, tmp_path):
    shutil.copytree(photos / "class0", tmp_path / "images")
    shutil.copytree(photos / "class1", tmp_path / "masks")
    assert ingest.open(tmp_path).classes == ["images", "masks"]


def test_label_maps_keep_their_indices(tmp_path):
    indices = np.arange(48).reshape(6, 8)
    palette = Image.fromarray(indices.astype(np.uint8))
    palette.putpalette(np.random.default_rng(0).bytes(768))
    expected = [indices, indices, indices * 1000, indices > 20, indices]
    grey, deep = Image.fromarray(indices.astype("u1")), Image.fromarray(expected[2].astype("u2"))
    for stem, labels in enumerate(
        [grey, palette, deep, Image.fromarray(expected[3]), grey.convert("RGB")]
    ):
        write_pair(tmp_path, stem, labels, grey)
    assert np.array_equal(batch_of(ingest.open(tmp_path), AS_STORED)["label"], expected)
    with pytest.raises(ingest.ConfigError, match="labels from 0 to 47000 do not fit uint8"):
        batch_of(ingest.open(tmp_path), ingest.recipes.spade(image_shape=(6, 8), train=False))
    write_pair(tmp_path, 0, palette.convert("RGB"))
    with pytest.raises(ingest.SampleError, match=r"masks/0\.png: it holds colours"):
        batch_of(ingest.open(tmp_path), AS_STORED)


@pytest.mark.parametrize("bits", [2, 4])
def test_greys_of_few_bits(data, tmp_path, bits):
    (path,) = data.glob(f"odd/**/basn0g0{bits}.png")
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
        shutil.copy(path, tmp_path / kind)
    assert batch_of(ingest.open(tmp_path), AS_STORED)["label"].max() in (2**bits - 1, 2**bits - 2)


def test_a_rotated_photograph_lines_up_with_an_upright_map(tmp_path):
    labels = np.zeros((40, 64), np.uint8)
    labels[:16, :24] = 200
    write_pair(tmp_path, "a", Image.fromarray(labels))
    (tmp_path / "images/a.png").unlink()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(labels)).save(tmp_path / "images/a.jpg", exif=exif, quality=95)
    batch = batch_of(ingest.open(tmp_path), AS_STORED)
    assert np.abs(batch["image"][0, ..., 0] - batch["label"][0]).max() < 5


def brute_force(root, wanted):
    paths = sorted(root.glob("annotations/validation/*"))
    return [path.stem for path in paths if set(np.unique(Image.open(path))) & set(wanted)]


def test_the_outdoor_list_follows_the_subset_and_the_files(copy):
    def opened(**options):
        return stems(ingest.open(copy, split="val", **options))

    outdoor = brute_force(copy, [3, 5, 10, 14, 17, 27, 61, 62, 69, 95, 114, 129])
    assert opened(outdoor_only=True) == outdoor and 0 < len(outdoor) < 39
    assert opened(subset_labels=["grass", 8]) == brute_force(copy, [10, 8]) != outdoor
    assert len(opened()) == len(opened(outdoor_only=True, subset_labels=[])) == 39
    changed = copy / f"annotations/validation/{outdoor[0]}.png"
    Image.new("L", Image.open(changed).size).save(changed)
    assert opened(outdoor_only=True) == outdoor[1:]
    with pytest.raises(ingest.ConfigError, match="no class 'skies'"):
        opened(subset_labels=["skies"])


LEAST = 5


def enough(labels):
    return len(np.unique(labels)) > LEAST


def test_a_filters_answers_are_kept_only_under_a_key(root, monkeypatch):
    source = ingest.open(root, split="val")
    counts = np.array([len(np.unique(Image.open(p))) for p in sorted(root.glob("ann*/val*/*"))])

    def above(least):
        return lambda labels: len(np.unique(labels)) > least

    for least in (5, 9):
        monkeypatch.setitem(globals(), "LEAST", least)
        for predicate in (enough, lambda labels: enough(labels), above(least)):
            assert len(source.filter(predicate)) == (counts > least).sum()
    assert len(source.filter(lambda labels: not enough(labels))) == (counts <= 9).sum()
    for least in (5, 9):
        monkeypatch.setenv("LEAST", str(least))
        kept = source.filter(lambda labels: above(int(os.environ["LEAST"]))(labels))
        assert len(kept) == len(source.filter(above(least), key=f"above {least}"))
        assert len(kept) == (counts > least).sum()
    monkeypatch.setattr("ingest.sources.wrappers.filter.decode_label_map", None)
    assert len(ingest.open(root, split="val").filter(above(5), key="above 5")) == (counts > 5).sum()


def test_a_large_filter_runs_on_ray(shared_ray, data, source, monkeypatch):
    monkeypatch.setattr("ingest.sources.scan._LARGE_SURVEY", 0)
    assert len(source.filter(lambda label: label in (1, 2))) == 50
    shards = ingest.open(data / "mds/ade20k", split="val", outdoor_only=True)
    first = ingest.open(data / "ade20k", split="val").select(range(12))
    assert len(shards) == len(ade20k.with_any_of(first.catalog, None)) < 12
    with pytest.raises(ingest.ConfigError, match=r"filter failed on sample 0: ZeroDivisionError"):
        source.filter(lambda label: 1 // int(label))


def test_the_grey_files_can_be_left_out(copy, tmp_path):
    stem = stems(ingest.open(copy, split="train"))[0]
    for path in copy.glob(f"*/training/{stem}.*"):
        content = path.rename(path.with_stem("ADE_train_00003020")).read_bytes()
    assert [len(ingest.open(copy, split="train", skip_grey=skip)) for skip in (False, True)] == [
        6,
        5,
    ]
    rows = [{"uid": uid, "image": content, "annotation": content} for uid in (b"00001701", b"1")]
    for split in ("train", "val"):
        write_mds(
            tmp_path / "mds" / split, rows, {"uid": "bytes", "image": "jpeg", "annotation": "png"}
        )
    lengths = [
        len(ingest.open(tmp_path / "mds", split=s, skip_grey=True)) for s in ("train", "val")
    ]
    assert lengths == [1, 2] and "label" in ingest.open(tmp_path / "mds/val").catalog.schema
