"""`source[i]`, and a recipe called on it."""

import pickle
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

import ingest
from ingest import transforms as T
from tests.support.streams import STORED, STREAMS


def rows_of(source, recipe, seed, epoch):
    options = {"batch_size": 1, "seed": seed, "shuffle": False, "pool": ingest.Pool(workers=0)}
    loader = ingest.Loader(source, recipe, **options)
    loader.set_epoch(epoch)
    return ({name: values[0] for name, values in batch.items()} for batch in loader)


def assert_same(found, expected):
    assert [*found] == [*expected]
    for name, value in expected.items():
        assert np.asarray(found[name]).dtype == np.asarray(value).dtype, name
        assert np.array_equal(found[name], value), name


def test_a_sample_is_its_files(data, source):
    sample = source[30]
    assert sample.keys() == {"image", "label", "index"}
    assert (sample["label"], sample["index"], source[-1]["index"]) == (1, 30, 99)
    assert np.array_equal(sample["image"], Image.open(source.name(30)))
    assert sample["image"].flags.writeable and len(list(source.select([4, 2]))) == 2
    scenes = ingest.open(data / "ade20k", split="train")
    labels = scenes.name(2).replace("/images/", "/annotations/").replace(".jpg", ".png")
    assert np.array_equal(scenes[2]["label"], Image.open(labels))
    case = ingest.open(STORED / "volumes-1")[1]
    assert np.array_equal(case["image"], np.load(STORED / "volumes-1/case_1_x.npy"))
    assert np.array_equal(case["label"], np.load(STORED / "volumes-1/case_1_y.npy"))
    for outside in (100, -101):
        with pytest.raises(IndexError):
            source[outside]


@pytest.mark.parametrize("name", [name for name in STREAMS if name != "policies"])
def test_a_recipe_gives_the_loaders_row(data, name):
    opened, recipe, _ = STREAMS[name]
    source = opened(data)
    for epoch in (0, 5):
        for i, row in zip(range(2), rows_of(source, recipe, 3, epoch), strict=False):
            assert_same(recipe(source[i], seed=3, epoch=epoch), row)


@pytest.mark.parametrize("name", ["imagenet", "ade20k", "nnunet"])
def test_a_plain_dict_gives_it_too(data, name):
    opened, recipe, _ = STREAMS[name]
    sample = opened(data)[1]
    for seed in range(8):
        expected = recipe(pickle.loads(pickle.dumps(sample)), seed=seed)
        found = recipe(dict(sample), seed=seed)
        assert all(np.array_equal(found[key], value) for key, value in expected.items())


def test_columns_maps_and_erasing(photos, tmp_path):
    rows = "".join(f"{photos}/class{n}/00{n}.jpg,0.{n + 1},note {n}\n" for n in range(3))
    (tmp_path / "a.csv").write_text(f"path,label,note\n{rows}")
    source = ingest.open(tmp_path / "a.csv", columns=["note"])
    assert source[1]["note"] == "note 1" and source[1]["label"] == pytest.approx(0.2)
    note = T.Map(lambda sample, rng: {**sample, "noise": rng.normal(size=3)})
    steps = [T.RandomCrop(24), note, T.Normalize([0.5], [0.5]), T.RandomErasing(1, value="random")]
    for i, row in enumerate(rows_of(source, ingest.Recipe(steps), 0, 0)):
        assert_same(ingest.Recipe(steps)(source[i]), row)
        assert_same(ingest.Recipe([*steps, T.MixUp()])(source[i]), row)


@pytest.mark.parametrize("option", [{"exif": False}, {"reduced_decode": True}])
def test_a_recipe_that_decodes_otherwise_still_gives_the_loaders_row(data, tmp_path, option):
    tags = Image.Exif()
    tags[0x0112] = 6
    Image.open(min(data.glob("imagenet/val/*/*"))).save(tmp_path / "turned.jpg", exif=tags)
    source, recipe = ingest.open(tmp_path), ingest.recipes.imagenet(size=16, **option)
    assert np.array_equal(source[0]["image"], ImageOps.exif_transpose(Image.open(source.name(0))))
    assert_same(recipe(source[0]), next(rows_of(source, recipe, 0, 0)))


def test_a_changed_sample_is_taken_as_it_is_and_left_alone(source):
    sample = source[0]
    sample["image"][:] = 100
    sample["label"] = 3
    row = ingest.Recipe([T.CenterCrop(4), T.ColorJitter((2, 2)), T.OneHot()])(sample)
    assert (row["image"] == 200).all() and row["label"].tolist() == [0, 0, 0, 1]
    assert (sample["image"] == 100).all()


def test_mistakes_and_bad_files_are_named(photos, tmp_path):
    folder = shutil.copytree(photos / "class0", tmp_path / "flat")
    (folder / "000.jpg").write_text("<html>")
    source, recipe = ingest.open(folder), ingest.recipes.imagenet()
    with pytest.raises(ingest.SampleError, match=r"000\.jpg: it is not an image"):
        source[0]
    with pytest.raises(ingest.SampleError, match=r"004\.jpg: Map raised ZeroDivisionError"):
        ingest.Recipe([T.Map(lambda sample, rng: 1 / 0)])(source[1])
    with pytest.raises(ingest.ConfigError, match="dict with 'image' and 'index'"):
        recipe(source[1]["image"])
    for wrong in (np.zeros((9, 9)), "a.jpg", np.zeros((0, 9, 3))):
        with pytest.raises(ingest.ConfigError, match="H,W,C"):
            recipe({"image": wrong, "index": 0})
        with pytest.raises(ingest.ConfigError, match="H,W,C"):
            (sample := source[1]).update(image=wrong)
            recipe(sample)
