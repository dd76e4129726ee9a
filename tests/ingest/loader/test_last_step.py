"""Which loaders drop a last step that is not full, and what filler rows hold."""

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import ingest
from ingest import transforms as T
from tests.support.helpers import SMALL, ids_of

SIZE = T.Resize((8, 8))
FIXED = [
    [SIZE],
    [SIZE, T.RandomHorizontalFlip(p=1), T.GaussianBlur(3, 1.0), T.JPEG(50)],
    [SIZE, T.TenCrop(4)],
    [SIZE, T.Map(lambda sample, rng: sample)],
    v2.Compose([v2.Resize((8, 8), 1), v2.Lambda(lambda image: image), v2.ToImage()]),
]
RANDOM = [
    [T.RandomResizedCrop(8)],
    [SIZE, T.RandomApply([T.Grayscale(3)], p=0.01)],
    [SIZE, T.Views([[], [T.ColorJitter(0.2)]])],
    [SIZE, T.Normalize([0], [1]), T.MixUp()],
    v2.Compose([v2.RandomResizedCrop(8, interpolation=1), v2.ToImage()]),
]


def samples_in_an_epoch(source, recipe, **options):
    with ingest.Loader(source.select(range(7)), recipe, batch_size=4, **options) as loader:
        return len({*ids_of(loader)})


@pytest.mark.parametrize("steps", FIXED)
def test_a_recipe_without_a_random_step_drops_only_if_told_that_it_trains(source, steps):
    assert samples_in_an_epoch(source, ingest.Recipe(steps)) == 7
    assert samples_in_an_epoch(source, ingest.Recipe(steps, train=True)) == 4
    assert samples_in_an_epoch(source, ingest.Recipe(steps, train=True), shuffle=False) == 7


@pytest.mark.parametrize("steps", RANDOM)
def test_a_random_recipe_drops_only_in_shuffled_training(source, steps):
    assert samples_in_an_epoch(source, ingest.Recipe(steps)) == 4
    assert samples_in_an_epoch(source, ingest.Recipe(steps), shuffle=False) == 7
    assert samples_in_an_epoch(source, ingest.Recipe(steps, train=False), shuffle=True) == 7
    assert samples_in_an_epoch(source, ingest.Recipe(steps), shuffle=False, last="drop") == 4


def test_a_ray_dataset_has_the_last_samples_too(source, shared_ray):
    loader = ingest.Loader(source.select(range(7)), SMALL, batch_size=4, shuffle=False)
    assert [row["index"] for row in loader.to_ray_dataset().take_all()] == [*range(7)]


def test_a_state_of_a_loader_that_dropped_resumes_on_the_same_samples(source):
    before = ingest.Loader(source, ingest.Recipe([SIZE]), batch_size=30, last="drop")
    before.set_epoch(2, step=1)
    after = ingest.Loader(source, ingest.Recipe([SIZE]), batch_size=30)
    after.load_state_dict(before.state_dict())
    found = ids_of(after)
    assert len(found) == 70 and found[:60] == ids_of(before)


def with_a_bad_and_a_missing_row(fields, *steps, **options):
    """One batch of a good row, a skipped one, a good one and padding."""

    def fail(sample, rng):
        return {**sample, "unused": 1 // (int(sample["index"]) - 1)}

    source = ingest.open([{"image": np.full((8, 8, 3), 9, np.uint8), **fields}] * 3)
    recipe = ingest.Recipe([T.Map(fail), *steps], train=False)
    loader = ingest.Loader(source, recipe, batch_size=4, last="pad", max_errors=1, **options)
    (batch,) = loader.torch("cpu")
    assert batch["mask"].tolist() == [True, False, True, False]
    return batch


@pytest.mark.parametrize("label", [1, np.uint8(1), np.ones((8, 8), np.uint8)])
@pytest.mark.parametrize("ragged", [(), ("label",)])
def test_cross_entropy_counts_no_filler_row(label, ragged):
    labels = torch.stack([*with_a_bad_and_a_missing_row({"label": label}, ragged=ragged)["label"]])
    scores = torch.zeros(4, 2, *labels.shape[1:])
    losses = torch.nn.functional.cross_entropy(scores, labels, reduction="none")
    assert losses.reshape(4, -1).any(1).tolist() == [True, False, True, False]


def test_mixed_labels_of_filler_rows_are_zeros():
    batch = with_a_bad_and_a_missing_row({"label": 1}, T.MixUp(num_classes=2))
    assert np.allclose(batch["label"], [[0, 1], [0, 0], [0, 1], [0, 0]])


def test_filler_rows_have_no_objects():
    fields = {"boxes": np.float32([[0, 0, 4, 4]]), "box_labels": np.int64([3])}
    listed = with_a_bad_and_a_missing_row(fields)
    assert [*map(len, listed["boxes"])] == [*map(len, listed["box_labels"])] == [1, 0, 1, 0]
    padded = with_a_bad_and_a_missing_row(fields, max_boxes=1)
    assert padded["box_labels"].ravel().tolist() == [3, -1, 3, -1]


def test_a_batch_of_two_images_each_may_pass_the_size_of_a_block(monkeypatch):
    monkeypatch.setattr("actors.process.memory.BLOCK_BYTES", 500)
    items = [{"image": np.full((8, 8, 3), n, np.uint8)} for n in range(12)]
    source = ingest.open(
        [item | {"right": item["image"] + 1} for item in items], image=["image", "right"]
    )
    batches = [*ingest.Loader(source, ingest.Recipe([], train=False), batch_size=6)]
    assert [n for batch in batches for n in batch["right"][:, 0, 0, 0]] == [*range(1, 13)]
