"""A new kind of field, transform, kernel or executor is one file and one registering line."""

import graphlib
import importlib
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grimp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ingest
from actors import blocks
from actors import operations as op
from actors.kinds import Attached
from actors.kinds.schema import Schema
from ingest import tools
from ingest import transforms as T
from ingest.runtime import executors, in_process
from ingest.sources import registry
from ingest.sources.wrappers.selection import Selection
from tests.support.helpers import SMALL, epoch_of
from tests.support.processes import REPOSITORY


def test_no_module_imports_itself_by_any_way():
    """import-linter's contract leaves out the circles that pass through an `__init__`."""
    graph = grimp.build_graph("actors", "ingest", "jobs", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) == len(imports)


class Spots(Attached):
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


def test_the_manuals_extensions_work_from_a_package_on_any_executor(
    executor, site_folder, tmp_path, monkeypatch
):
    page = (REPOSITORY / "docs/tutorials/extending.md").read_text()
    *parts, _ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    name = f"plugin_{executor.replace('-', '_')}"
    (site_folder / f"{name}.py").write_text("\n".join(parts))
    importlib.invalidate_caches()
    monkeypatch.setattr(registry, "FORMATS", [*registry.FORMATS])
    plugin = importlib.import_module(name)
    (data := tmp_path / "data").mkdir()
    image = np.full((64, 128, 3), (1, 2, 3), np.uint8)
    for number in range(12):
        np.savez(data / f"{number:02}.npz", image=image, gaze=[[2.0 * number, 16]])
    with ingest.Loader(ingest.open(data), plugin.recipe, batch_size=12) as loader:
        (batch,) = loader
    assert batch["gaze"].tolist() == [[[sample, 4]] for sample in batch["index"]]
    assert {(*pixel,) for pixel in batch["image"][..., 0, 0].tolist()} == {(3, 1, 2), (2, 3, 1)}
    with pytest.raises(ingest.ConfigError, match="'mds' already"):
        ingest.extend.register_format(ingest.extend.Format(("mds",), tuple))


def test_a_formats_option_is_refused_for_another(photos):
    with pytest.raises(ingest.ConfigError, match="fold= is an option of the format 'nnunet'"):
        ingest.open(photos, fold=1)


def test_the_commands_import_only_exported_names():
    for path in REPOSITORY.glob("jobs/**/*.py"):
        text = path.read_text()
        assert not re.search(r"\.(catalog|stepper)\b", text), path
        for name in re.findall(r"\btools\.(\w+)", text):
            assert name in tools.__all__, (path, name)


class Executor(in_process.InProcessExecutor):
    works_ahead, threads, taken = True, ThreadPoolExecutor(2), 0

    def submit(self, ticket):
        return self.threads.submit(super().take, ticket)

    def take(self, order):
        Executor.taken += 1
        return order.result()


def test_a_new_executor(source, monkeypatch):
    expected = epoch_of([ingest.Loader(source, SMALL, batch_size=10)])
    monkeypatch.setitem(executors.EXECUTORS, "threads", f"{__name__}:Executor")
    monkeypatch.setenv(executors.VARIABLE, "threads")
    assert epoch_of([ingest.Loader(source, SMALL, batch_size=10)]) == expected and Executor.taken
