from pathlib import Path

import numpy as np
import pytest
import ray
from PIL import Image

import ingest
from tests.support.helpers import SMALL, epoch_of, ranks, render

pytestmark = pytest.mark.usefixtures("shared_ray")


def files(source, count):
    return [
        {"id": i, "image": Path(source.name(i)).read_bytes(), "note": f"n{i}", "index": -i}
        for i in range(count)
    ]


@pytest.mark.parametrize("options", [{}, {"last": "short"}, {"steps_per_epoch": 9}])
def test_to_ray_dataset_is_the_global_stream(source, options):
    with ranks(2, source, SMALL, batch_size=4, **options) as loaders:
        for loader in loaders:
            loader.set_epoch(1, step=2)
        rows = loaders[1].to_ray_dataset(epochs=2).take_all()
        expected = epoch_of(loaders) + epoch_of(loaders)
    assert [(row["index"], row["image"].tobytes()) for row in rows] == expected
    assert all(row["label"] == row["index"] // 25 and row["mask"] for row in rows)


def test_apply_gives_the_loaders_pixels_and_keeps_other_columns(source):
    dataset = ray.data.from_items(files(source, 20)[::-1], override_num_blocks=3)
    rows = ingest.apply(dataset, SMALL, id_column="id", seed=5, epoch=0).take_all()
    rows.sort(key=lambda row: row["id"])
    assert np.array_equal([row["image"] for row in rows], render(source, SMALL, range(20), seed=5))
    assert [(row["note"], row["index"]) for row in rows] == [(f"n{i}", -i) for i in range(20)]


def test_apply_keys_on_text_and_epoch(tmp_path):
    # In noise, two different crops or colours never give equal pixels.
    noise = np.random.default_rng(0).integers(0, 256, (25, 64, 64, 3), np.uint8)
    for number, image in enumerate(noise):
        Image.fromarray(image).save(tmp_path / f"{number}.png")

    def pixels(blocks, epoch):
        dataset = ray.data.read_binary_files(
            str(tmp_path), include_paths=True, override_num_blocks=blocks
        )
        rows = ingest.apply(dataset, SMALL, id_column="path", epoch=epoch).take_all()
        return {(row["path"], row["image"].tobytes()) for row in rows}

    first = pixels(1, 0)
    assert len(first) == 25 and first == pixels(4, 0)
    assert not first & pixels(1, 1)


def test_each_pass_over_an_applied_dataset_is_the_next_epoch(source):
    def pixels(dataset):
        return sorted((row["id"], row["image"].tobytes()) for row in dataset.iter_rows())

    def expected(epoch):
        return [(i, SMALL(source[i], epoch=epoch)["image"].tobytes()) for i in range(4)]

    dataset = ray.data.from_items(files(source, 4), override_num_blocks=1).map(lambda row: row)
    list(dataset.iter_rows())
    moving, fixed = (ingest.apply(dataset, SMALL, id_column="id", epoch=e) for e in (None, 1))
    for epoch in range(2):  # runs of its input and of a sibling do not count
        assert pixels(moving) == expected(epoch) and pixels(fixed) == expected(1)
        list(dataset.iter_rows())


def test_a_ray_that_counts_no_passes_needs_an_epoch(source, monkeypatch):
    monkeypatch.setattr("ingest.runtime.ray.internals.finished_executions", lambda context: None)
    with pytest.raises(ingest.ConfigError, match="with epoch="):
        ingest.apply(ray.data.from_items(files(source, 4)), SMALL, id_column="id")


def test_apply_takes_unequal_sizes(source):
    recipe = ingest.Recipe([])
    rows = ingest.apply(ray.data.from_items(files(source, 4)), recipe, id_column="id").take_all()
    assert all(np.array_equal(r["image"], render(source, recipe, [r["id"]])[0]) for r in rows)
    assert len(rows) == 4


def test_apply_names_a_bad_row_and_a_missing_column():
    dataset = ray.data.from_items([{"id": "x7", "image": b"<html>"}])
    with pytest.raises(ingest.SampleError, match="id=x7"):
        ingest.apply(dataset, SMALL, id_column="id", epoch=0).take_all()
    with pytest.raises(ingest.ConfigError, match="no column 'key'"):
        ingest.apply(dataset, SMALL, id_column="key", epoch=0).take_all()


def test_max_errors_counts_over_the_whole_dataset():
    black = np.zeros((8, 8, 3), np.uint8)
    bad = 3, 70, 140  # each lies in another block
    source = ingest.open([{"image": b"<html>" if n in bad else black} for n in range(150)])

    def ids(max_errors, epochs=1):
        options = {"batch_size": 5, "shuffle": False, "max_errors": max_errors}
        dataset = ingest.Loader(source, SMALL, **options).to_ray_dataset(epochs)
        return [row["index"] for row in dataset.take_all()]

    assert ids(3, epochs=2) == [n for n in range(150) if n not in bad] * 2
    with pytest.raises(ingest.SampleError, match="already skipped 2"):
        ids(2)


def test_the_users_data_context_is_untouched(source):
    before = repr(ray.data.DataContext.get_current())
    with ingest.Loader(source, SMALL, batch_size=50) as loader:
        list(loader)
        loader.to_ray_dataset().take_all()
    assert repr(ray.data.DataContext.get_current()) == before
