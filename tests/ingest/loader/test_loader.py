import gc
import pickle
import shutil

import numpy as np
import pytest
import torch

import ingest
from ingest import transforms as T
from tests.support.helpers import SMALL, SMALL_EVAL, dealt, epoch_of, ids_of, ranks, render

pytestmark = pytest.mark.usefixtures("executor")


def test_two_epochs_are_equal_on_1_2_and_4_ranks(data):
    source = ingest.open(data / "imagenet", split="train")
    runs = []
    for world_size in (1, 2, 4):
        with ranks(
            world_size, source, ingest.recipes.imagenet(), batch_size=16 // world_size
        ) as all_:
            runs.append([epoch_of(all_), epoch_of(all_)])
    assert runs[0] == runs[1] == runs[2]
    first, second = map(dict, runs[0])
    assert len(first) == len(second) == 123 // 16 * 16
    assert list(first) != list(second)
    assert all(first[i] != second[i] for i in first.keys() & second.keys())


def test_the_sequence_depends_on_the_seed_but_not_on_batch_size_or_pool(source):
    def epoch(**options):
        with ranks(1, source, SMALL, last="short", **options) as loaders:
            return epoch_of(loaders)

    reference = epoch(batch_size=7)
    assert sorted(sample for sample, _ in reference) == list(range(100))
    assert epoch(batch_size=64, pool=ingest.Pool("cpu", workers=1)) == reference
    assert not set(epoch(batch_size=7, seed=1)) & set(reference)


def test_batches_have_the_promised_fields(source):
    with ingest.Loader(source, SMALL_EVAL, batch_size=60) as loader:
        batches = list(loader)
        assert loader.stats()["samples"] == 100
    shapes = {name: (value.shape, value.dtype) for name, value in batches[1].items()}
    assert shapes == {
        "image": ((40, 3, 16, 16), np.float32),
        "label": ((40,), np.int64),
        "index": ((40,), np.int64),
        "mask": ((40,), bool),
    }
    assert all(value.flags.writeable for value in batches[0].values())
    assert np.array_equal(np.concatenate([b["image"] for b in batches]), render(source, SMALL_EVAL))
    assert np.concatenate([b["label"] for b in batches]).tolist() == [i // 25 for i in range(100)]


@pytest.mark.parametrize(
    ("last", "batch_size", "final_step"),
    [
        ("short", 2, [[8], [9], [10], [-1]]),
        ("pad", 2, [[8, -1], [9, -1], [10, -1], [-1, -1]]),
        ("short", 5, [[0, 4, 8], [1, 5, 9], [2, 6, 10], [3, 7]]),
    ],
)
def test_11_evaluation_samples_on_4_ranks_count_once(source, last, batch_size, final_step):
    with ranks(
        4, source.select(range(11)), SMALL_EVAL, batch_size=batch_size, last=last
    ) as loaders:
        steps = list(zip(*loaders, strict=True))
        assert {len(loader) for loader in loaders} == {len(steps)}
    assert [sample for step in steps for sample, _ in dealt(step)] == list(range(11))
    assert [batch["index"].tolist() for batch in steps[-1]] == final_step
    for batch in steps[-1]:
        filler = ~batch["mask"]
        assert batch["image"].shape == (len(filler), 3, 16, 16)
        assert not batch["image"][filler].any() and (batch["label"][filler] == -100).all()


def test_map_adds_fields_repeats_and_shapes_a_rank_without_samples(source):
    def annotate(sample, rng):
        extras = {"noise": rng.normal(size=(2, 3)), "text": f"#{sample['index']}", "weight": 0.5}
        return {**sample, **extras, "label": sample["label"] + 10}

    recipe = ingest.Recipe([T.Resize((4, 6)), T.Map(annotate)], train=False)
    with ranks(3, source.select([0, 99]), recipe, batch_size=2) as loaders:
        (first,), (second,), (empty,) = map(list, loaders)
    with ingest.Loader(source.select([0, 99]), recipe, batch_size=2) as loader:
        (both,), (next_epoch,) = list(loader), list(loader)
    assert both["text"] == ["#0", "#1"] and both["label"].tolist() == [10, 13]
    assert np.array_equal(both["noise"], np.concatenate([first["noise"], second["noise"]]))
    assert len(np.unique([both["noise"], next_epoch["noise"]])) == 24
    assert (empty["text"], empty["label"].tolist(), empty["weight"].tolist()) == ([""], [-100], [0])
    assert (empty["noise"].shape, empty["image"].shape) == ((1, 2, 3), (1, 3, 4, 6))


def test_unlabelled_images_of_unequal_sizes(photos, tmp_path):
    source = ingest.open(shutil.copytree(photos / "class0", tmp_path / "flat"))
    with ingest.Loader(source, ingest.Recipe([], train=False), batch_size=1) as loader:
        batches = list(loader)
    assert batches[0].keys() == {"image", "index", "mask"}
    expected = render(source, ingest.Recipe([]))
    assert all(np.array_equal(b["image"][0], e) for b, e in zip(batches, expected, strict=True))
    with pytest.raises(ingest.ConfigError, match=r"unequal shapes.*000\.jpg.*004\.jpg"):
        list(ingest.Loader(source, ingest.Recipe([], train=False), batch_size=2))


def test_torch_view(source):
    with ingest.Loader(source, SMALL, batch_size=10) as loader:
        expected = list(loader)
        view = loader.torch("cpu", map=lambda batch: (batch["image"], batch["label"]))
        view.sampler.set_epoch(0)
        assert (len(view), view.batch_size, view.dataset) == (10, 10, source)
        for (image, label), batch in zip(view, expected, strict=True):
            assert torch.equal(image, torch.from_numpy(batch["image"])) and image.is_contiguous()
            assert label.dtype == torch.int64
        assert len(list(view)) == 10 and view.state_dict()["epoch"] == 2
        with pytest.raises(ingest.ConfigError, match="no cuda:99"):
            loader.torch("cuda:99")


def test_kept_batches_and_views_of_them_are_never_overwritten(source):
    with ingest.Loader(source, ingest.recipes.imagenet(size=128), batch_size=4) as loader:
        expected = [batch["image"].copy() for batch in loader]
        loader.set_epoch(0)
        kept = list(loader)
        loader.set_epoch(0)
        views = [batch["image"][1, :, ::2] for batch in loader.torch("cpu")]
        addresses = {batch["image"].ctypes.data for batch in loader}
    gc.collect()
    assert len(addresses) <= 3  # whereas memory that was let go is used again
    for image, batch, view in zip(expected, kept, views, strict=True):
        assert np.array_equal(batch["image"], image) and np.array_equal(view, image[1, :, ::2])


def test_a_copy_and_a_closed_loader_go_on_from_the_same_place(source):
    with ingest.Loader(source, SMALL, batch_size=10) as loader:
        list(loader)
        copy = pickle.loads(pickle.dumps(loader))
    with loader, copy:
        assert ids_of(copy) == ids_of(loader) and loader.epoch == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.0}, "integer"),
        ({"batch_size": 2, "last": "wrap"}, "'drop', 'short', 'pad'"),
        ({"batch_size": 2, "rank": 1}, "together"),
        ({"batch_size": 2, "rank": 2, "world_size": 2}, "does not exist"),
        ({"batch_size": 51, "rank": 0, "world_size": 2}, "100 samples do not fill one step of 102"),
        ({"batch_size": 101}, "do not fill one step of 101"),
        ({"batch_size": 2, "pool": "cpu"}, "Pool"),
    ],
)
def test_wrong_arguments(source, options, message):
    with pytest.raises(ingest.ConfigError, match=message):
        ingest.Loader(source, SMALL, **options)


def test_a_global_batch_gives_the_same_steps_on_any_ranks(source):
    def steps(world_size):
        with ranks(world_size, source, SMALL, global_batch_size=10) as loaders:
            return [dealt(step) for step in zip(*loaders, strict=True)]

    assert steps(3) == steps(1) == steps(4) and len(steps(1)) == 10
    with pytest.raises(ingest.ConfigError, match="either batch_size"):
        ingest.Loader(source, SMALL, batch_size=2, global_batch_size=4)
