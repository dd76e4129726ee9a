"""A new kind of field, transform, kernel or executor is one file and one registering line."""

import graphlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import grimp
import numpy as np
import pytest
from helpers import SMALL, epoch_of
from hypothesis import given, settings
from hypothesis import strategies as st

import ingest
from actors import blocks
from actors import operations as op
from actors.backends import cpu
from actors.kinds import Following
from actors.schema import Schema
from ingest import transforms as T
from ingest.runtime import executors, in_process
from ingest.sources.wrappers.selection import Selection
from ingest.transforms.base import SampleTransform


def test_no_module_imports_itself_by_any_way():
    """import-linter's contract leaves out the circles that pass through an `__init__`."""
    graph = grimp.build_graph("actors", "ingest", "jobs", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) == len(imports)


class Spots(Following):
    name = "spots"

    def open(self, cell, canvas, settings):
        spots = SimpleNamespace(at=cell.value, array=lambda: spots.at)
        spots.follow = lambda mapping: setattr(spots, "at", mapping.points(spots.at))
        return spots


class Spotted(Selection):
    """Black images, each with a white square around its spot."""

    def __init__(self, parent):
        super().__init__(parent, range(12))
        self.schema = Schema({**parent.schema, "spots": Spots()})

    def reader_for(self, draw):
        def read(ticket):
            block, images = self.reader()(ticket), np.zeros((len(ticket), 90, 120, 3), np.uint8)
            spots = [np.array([[40.0 + i, 50 + 2 * i]]) for i in ticket["index"].to_pylist()]
            for image, ((y, x),) in zip(images, np.int64(spots), strict=True):
                image[y - 3 : y + 3, x - 3 : x + 3] = 255
            for name, values in (("image", images), ("spots", spots)):
                block = block.drop_columns([name] * (name in block.column_names))
                block = block.append_column(name, blocks.column_of(values, blocks.ARRAYS))
            return block

        return read


@pytest.mark.parametrize(
    "step",
    [
        T.RandomResizedCrop((100, 150), scale=(0.8, 1)),
        ingest.recipes.contrastive.LegacyBicubic(200),
        T.RandomCrop(100, padding=10),
        T.Compose([T.RandomHorizontalFlip(), T.RandomVerticalFlip()]),
        T.RandomRotation(90, "bilinear"),
        T.RandomAffine(30, (0.1, 0.1), (0.8, 1.5), 15, "bilinear"),
        ingest.recipes.contrastive.ElasticDeformation(),
    ],
)
def test_a_new_kind_follows_all_geometry_and_is_padded(source, step):
    spotted, recipe = ingest.Source(Spotted(source.catalog)), ingest.Recipe([step])
    (batch,) = ingest.Loader(spotted, recipe, batch_size=13, last="pad")
    assert batch["spots"].shape == (13, 1, 2) and not batch["spots"][12].any()
    for image, (spot,) in zip(batch["image"][:12, 0], batch["spots"], strict=False):
        centre = (np.indices(image.shape) * image).sum((1, 2)) / image.sum() + 0.5
        assert np.abs(centre - spot).max() < 0.3


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.integers(4, 12), min_size=3, max_size=3), st.integers(-3, 3), st.integers(0, 2))
def test_a_volumes_points_land_in_the_voxels_that_take_them(sides, start, axis):
    for operation in (op.Window((start,) * 3, (9, 9, 9)), op.Mirror(axis), op.Zoom((4, 3, 2))):
        mapping = operation.mapping(tuple(sides))
        taps = np.array(mapping[axis].taps)
        landed = mapping.points(np.repeat(taps[:, None] + 0.5, 3, axis=1))[:, axis]
        reach = max(abs(mapping[axis].scale), 1) / 2 + 1e-9
        assert (np.abs(landed - np.arange(len(taps)) - 0.5)[taps >= 0] <= reach).all()


@dataclass
class Roll(op.Operation):
    channels: int


class RandomRoll(SampleTransform):
    def draw(self, canvas, chance):
        yield Roll(chance.integer(1, 2))


def test_a_new_transform_and_its_kernel(source, monkeypatch):
    monkeypatch.setitem(cpu.KERNELS, Roll, lambda roll, image: np.roll(image, roll.channels, 2))
    recipe, sample = ingest.Recipe([RandomRoll()], layout="channels_last"), source[0]
    found = {recipe(sample, epoch=epoch)["image"].tobytes() for epoch in range(12)}
    assert found == {np.roll(sample["image"], shift, 2).tobytes() for shift in (1, 2)}


class Executor(in_process.Executor):
    works_ahead, threads, taken = True, ThreadPoolExecutor(2), 0

    def submit(self, ticket):
        return self.threads.submit(super().take, ticket)

    def take(self, order):
        Executor.taken += 1
        return order.result()


def test_a_new_executor(source, monkeypatch):
    expected = epoch_of([ingest.Loader(source, SMALL, batch_size=10)])
    monkeypatch.setitem(executors.EXECUTORS, "threads", __name__)
    monkeypatch.setenv(executors.VARIABLE, "threads")
    assert epoch_of([ingest.Loader(source, SMALL, batch_size=10)]) == expected and Executor.taken
