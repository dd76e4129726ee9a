"""Videos from `open` to a loader's batches."""

import pickle
import shutil

import numpy as np
import pytest

pytest.importorskip("av")

import ingest
from ingest import transforms as T
from ingest.sources.video import indexes
from tests.support.videos import decoded, write_classes, write_video

TRAIN = ingest.recipes.video(size=24, frames=4, stride=3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("videos"))


@pytest.fixture(scope="module")
def videos(folder):
    return ingest.open(folder)


def rows(source, recipe, **options):
    if not isinstance(recipe, ingest.Recipe):
        recipe = ingest.Recipe(recipe, layout="channels_last", train=False)
    with ingest.Loader(source, recipe, **{"batch_size": 1, **options}) as loader:
        return [{n: v[at] for n, v in b.items()} for b in loader for at in range(len(b["index"]))]


def assert_same(first, second):
    assert len(first) == len(second)
    for one, other in zip(first, second, strict=True):
        assert one.keys() == other.keys()
        assert all(np.array_equal(one[name], other[name]) for name in one)


def assert_frames(row, expected, name):
    """The files from Kinetics have wide pixels, which Pillow's resizing rounds differently."""
    difference = np.abs(row["video"].astype(np.int16) - expected[row["frames"]]).max()
    assert difference <= ("k400" in name), (name, row["frames"])


def test_class_folders_give_clips_in_the_fixed_shapes(videos):
    assert (videos.classes, [*videos.schema]) == (["class0", "class1"], ["video", "label"])
    assert videos.labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert videos.catalog.listed_sizes()[:3].tolist() == [[48, 80], [80, 80], [64, 80]]
    assert np.array_equal(videos[1]["video"], decoded(videos.name(1)))
    assert len(pickle.loads(pickle.dumps(videos)).filter(lambda label: label == 1)) == 3
    with ingest.Loader(videos, TRAIN, batch_size=3) as loader:
        batch = next(iter(loader))
        assert next(iter(loader.torch("cpu")))["video"].shape == (3, 3, 4, 24, 24)
    assert [*batch] == ["video", "frames", "label", "index", "mask"]
    assert (batch["video"].shape, batch["video"].dtype) == ((3, 3, 4, 24, 24), np.float32)
    assert (batch["frames"].shape, batch["frames"].dtype) == ((3, 4), np.int64)
    assert np.array_equal(TRAIN(videos[batch["index"][1]])["video"], batch["video"][1])


@pytest.mark.parametrize("part", ["clips", pytest.param("odd", marks=pytest.mark.slow)])
def test_random_clips_of_real_files_equal_a_sequential_decode(data, part):
    source = ingest.open(data / "video" / part)
    assert len(source) == len([*(data / "video" / part).iterdir()]) > 7
    for i in range(len(source)):
        expected, one = decoded(source.name(i)), source.select([i] * 2)
        for seed, step in enumerate([T.RandomClip(8, 4), T.RandomClip(4, fps=2)]):
            for row in rows(one, [step], seed=seed + 2 * i):
                assert_frames(row, expected, source.name(i))


@pytest.mark.slow
def test_every_frame_of_every_real_file_equals_a_sequential_decode(data):
    source = ingest.open(sorted((data / "video").glob("*/*")))
    for i in range(len(source)):
        expected, seen = decoded(source.name(i)), set()
        step = T.UniformClips(16, clips=len(expected) // 16 + 1)
        for row in rows(source.select([i]), [step]):
            assert_frames(row, expected, source.name(i))
            seen |= {*row["frames"].tolist()}
        assert seen == {*range(len(expected))}


def test_a_clip_starts_anywhere_that_leaves_room(videos):
    drawn = rows(videos.select([0] * 80), [T.RandomClip(4, 11), T.CenterCrop(1)], batch_size=80)
    assert {tuple(row["frames"]) for row in drawn} == {(*range(s, 40, 11),)[:4] for s in range(7)}


def test_a_short_video_ends_on_its_last_frame(videos):
    for step in T.RandomClip(5, 15), T.UniformClips(5, 15), T.RandomClip(5, fps=25 / 15):
        (row,) = rows(videos.select([0]), [step])
        assert row["frames"].tolist() == [0, 15, 30, 39, 39]
        assert np.array_equal(row["video"], decoded(videos.name(0))[row["frames"]])


def test_fps_takes_the_frames_that_are_shown(tmp_path):
    write_video(tmp_path / "a.mkv", times=[*range(10), *range(20, 41, 2)])
    found = rows(ingest.open(tmp_path), [T.UniformClips(5, clips=2, fps=5)])
    assert [row["frames"].tolist() for row in found] == [[0, 5, 9, 9, 10], [10, 12, 15, 17, 20]]


@pytest.mark.parametrize("is_mixed", [False, True])
def test_evaluation_tells_which_clips_belong_together(videos, is_mixed):
    source = ingest.mix([videos, videos.select([1])], weights=[1, 1]) if is_mixed else videos
    recipe = ingest.recipes.video(train=False, size=16, frames=4, stride=3, clips=3)
    found = rows(source, recipe, batch_size=4)
    expected = [(video, clip) for video in range(len(source)) for clip in range(3)]
    assert [(row["index"], row["clip"]) for row in found] == expected
    assert [row["frames"][0] for row in found[:3]] == [0, 15, 30]
    sample = source[1]
    sample["clip"] = 2
    assert_same([recipe(sample)], found[5:6])
    padded = rows(source, recipe, batch_size=4, last="pad", rank=1, world_size=2)
    assert_same([row for row in padded if row["mask"]], found[1::2])
    assert padded[-1]["index"] == -1


def test_any_number_of_ranks_and_a_resume_give_the_same_rows(videos):
    source = videos.select([*range(6)] * 2)
    expected = rows(source, TRAIN, batch_size=6, seed=3)
    for rank in range(3):
        own = rows(source, TRAIN, batch_size=2, seed=3, rank=rank, world_size=3)
        assert_same(own, expected[rank::3])
    with ingest.Loader(source, TRAIN, batch_size=6, seed=3) as loader:
        next(batches := iter(loader))
        state = loader.state_dict()
        del batches
    with ingest.Loader(source, TRAIN, batch_size=3, seed=3, rank=1, world_size=2) as resumed:
        resumed.load_state_dict(state)
        (batch,) = resumed
    assert np.array_equal(batch["video"], [row["video"] for row in expected[7::2]])
    cached = ingest.Recipe(TRAIN.steps, cache=True)
    assert_same(rows(source, cached, batch_size=6, seed=3), expected)


def test_every_executor_gives_the_same_clips(videos, executor):
    for row in rows(videos, TRAIN, batch_size=2):
        assert_same([row], [TRAIN(videos[row["index"]])])


def test_a_bad_video_is_a_sample_error_with_its_name(folder, tmp_path):
    shutil.copytree(folder, copy := tmp_path / "set")
    (copy / "class0/0.mp4").write_bytes(b"")
    (copy / "class1/1.mp4").write_bytes((folder / "class1/1.mp4").read_bytes()[:-900])
    with pytest.raises(ingest.SampleError, match=r"0\.mp4: the file is empty"):
        rows(ingest.open(copy), TRAIN, shuffle=False)
    with ingest.Loader(
        ingest.open(copy), TRAIN, batch_size=1, max_errors=2, shuffle=False
    ) as loader:
        assert [batch["mask"][0] for batch in loader] == [False, True, True] * 2
        assert "1.mp4: it is cut short" in str(loader.errors[1])


def test_indexes_are_made_once_and_again_after_a_change(tmp_path, monkeypatch):
    write_video(tmp_path / "a.mp4")
    before, made, make = ingest.open(tmp_path), [], indexes.make_index
    monkeypatch.setattr(indexes, "make_index", lambda *given: made.append(1) or make(*given))
    assert len(ingest.open(tmp_path)[0]["video"]) == 40 and not made
    write_video(tmp_path / "a.mp4", count=30)
    assert len(ingest.open(tmp_path)[0]["video"]) == 30 and made
    with pytest.raises(ingest.SourceError, match="has changed"):
        rows(before, TRAIN)


def test_many_videos_are_indexed_by_workers(folder, tmp_path, monkeypatch, local_workers, videos):
    monkeypatch.setattr(indexes, "_MANY_VIDEOS", 2)
    source = ingest.open(shutil.copytree(folder, tmp_path / "set"))
    assert_same([source[4]], [videos[4]])


def test_splits_and_lists_of_files(folder, tmp_path):
    for split in "train", "val":
        shutil.copytree(folder, tmp_path / split)
    assert ingest.splits(tmp_path) == ["train", "val"]
    assert ingest.open(tmp_path, split="val").classes == ["class0", "class1"]
    listed = ingest.open(sorted(folder.glob("*/*"))[:2], labels=["b", "a"])
    assert ([*listed.schema], listed[0]["label"]) == (["video", "label"], 1)
    assert len(ingest.open(folder / "class0/0.mp4")[0]["video"]) == 40


def test_images_and_videos_together(photos, folder, tmp_path):
    shutil.copytree(photos, images := tmp_path / "images")
    shutil.copy(folder / "class0/0.mp4", images / "class0")
    assert ingest.open(images).fingerprint == ingest.open(photos).fingerprint
    shutil.copytree(folder, both := tmp_path / "both")
    shutil.copy(photos / "class0/000.jpg", both / "teaser.jpg")
    assert len(ingest.open(both)) == 6
    (both / "teaser.jpg").rename(both / "class1/1.jpg")
    with pytest.raises(ingest.SourceError, match="media='videos' or media='images'"):
        ingest.open(both)
    assert [len(ingest.open(both, media=media)) for media in ("videos", "images")] == [6, 1]
    (both / "class0/7.wmv").touch()
    with pytest.raises(ingest.SourceError, match="1 WMV videos"):
        ingest.open(both, media="videos")


def test_mistakes_are_named(videos, source, folder, monkeypatch):
    for data, steps, message in [
        (videos, [T.Resize(8)], "first step must be RandomClip"),
        (source, [T.RandomClip(2)], "works on videos, but the source holds images"),
        (videos, [T.RandomClip(2), T.PadToLargest()], "PadToLargest works on images"),
        (videos, [T.Resize(8), T.RandomClip(2)], "must be a recipe's first step"),
    ]:
        with pytest.raises(ingest.ConfigError, match=message):
            rows(data, steps)
    monkeypatch.setattr("ingest.extras.find_spec", lambda name: None)
    with pytest.raises(ingest.ConfigError, match=r"pip install 'ray-ingest\[video\]'"):
        ingest.open(folder)


@pytest.mark.slow
def test_tensorflow_knows_a_clips_shape(videos):
    pytest.importorskip("tensorflow")
    recipe = ingest.recipes.video(size=24, frames=4, layout="channels_last")
    with ingest.Loader(videos, recipe, batch_size=2) as loader:
        dataset = loader.tensorflow(map=ingest.for_keras)
        assert dataset.element_spec[0].shape == next(iter(dataset))[0].shape == (2, 4, 24, 24, 3)


@pytest.mark.slow
def test_a_ray_dataset_has_a_row_for_each_clip(videos, shared_ray):
    recipe = ingest.recipes.video(train=False, size=8, frames=2, clips=2)
    with ingest.Loader(videos.select([0, 1]), recipe, batch_size=2) as loader:
        assert_same(loader.to_ray_dataset().take_all(), rows(videos.select([0, 1]), recipe))
