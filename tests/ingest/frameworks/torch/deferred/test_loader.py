"""Any script's images go through the core in `ingest.DataLoader`'s workers, and only there."""

import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data as D
from torchvision import transforms as V

import ingest
from actors.deferred import usage
from tests.support.loaders import TRAIN, assert_same

JITTERED = V.Compose([V.ColorJitter(0.4, 0.4, 0.4, 0.1), TRAIN])


class Own(D.Dataset):
    """It seeds itself, so that it draws the same under any loader."""

    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        torch.default_generator.manual_seed(index)
        try:
            image = Image.open(self.files[index]).convert("RGB")
        except OSError:
            return self[index - 1]
        return JITTERED(image), index


class Stream(D.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return map(self.dataset.__getitem__, range(len(self.dataset)))


class Counted(Own):
    def __getitem__(self, index):
        super().__getitem__(index)
        return usage.take() is not None


@pytest.fixture
def files(source, tmp_path):
    files = [source.name(i) for i in range(10)]
    Image.open(files[0]).save(tmp_path / "a.png")
    with open(files[1], "rb") as file:
        (tmp_path / "cut.jpg").write_bytes(file.read()[:-20])
    return [*files, tmp_path / "a.png", tmp_path / "cut.jpg"]


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Stream])
def test_the_bytes_are_torchs_and_the_loader_says_what_went_through_the_core(files, wrap):
    loader = ingest.DataLoader(wrap(Own(files)), 4, num_workers=1)
    assert "Its workers run" in str(loader) and loader.stats()["core_share"] is None
    assert_same(
        list(loader), list(D.DataLoader(wrap(Own(files)), 4, num_workers=1)), rtol=0, atol=0
    )
    report = "10 of 13 images (76%) went through the core. The others were in PNG format (2)"
    assert report in str(loader) and report in str(loader.stats())
    assert loader.stats()["core_share"] == 10 / 13


def test_nothing_is_patched_in_the_scripts_process(files):
    def patchable():
        return Image.Image.im, Image.Image.resize, V.Compose.__call__, V.functional.to_tensor

    before = patchable()
    for workers in (1, 0):
        with torch.random.fork_rng([]):
            list(loader := ingest.DataLoader(Own(files), 4, num_workers=workers))
    ingest.DataLoader(Own(files), num_workers=1).worker_init_fn(0)
    assert patchable() == before
    assert "set num_workers" in str(loader)


def test_without_the_core_it_says_so(files, monkeypatch):
    monkeypatch.setenv("INGEST_CORE", "0")
    loader = ingest.DataLoader(Counted(files), 12, num_workers=1)
    assert not next(iter(loader)).any()
    assert "INGEST_CORE=0" in str(loader)


def reverse_files(_):
    D.get_worker_info().dataset.files.reverse()


def test_torchs_loader_built_from_our_attributes_keeps_the_speed_and_the_scripts_start(files):
    class Named(Counted):
        def __getitem__(self, index):
            return super().__getitem__(index), str(self.files[index])

    ours = ingest.DataLoader(Named(files[:4]), 4, num_workers=1, worker_init_fn=reverse_files)
    names = "dataset", "batch_size", "num_workers", "collate_fn", "worker_init_fn"
    [(counted, order)] = D.DataLoader(**{name: getattr(ours, name) for name in names})
    assert counted.all() and [*order] == files[3::-1]
    assert pickle.loads(pickle.dumps(ours.worker_init_fn)).__name__ == "reverse_files"


@pytest.mark.slow
def test_accelerates_prepare_keeps_the_speed(files):
    from accelerate.data_loader import prepare_data_loader

    ours = ingest.DataLoader(Counted(files[:6] * 2), 3, num_workers=1)
    prepared = prepare_data_loader(ours, num_processes=2, process_index=1)
    assert torch.cat([*prepared]).tolist() == [True] * 6


def test_lightning_still_finds_no_worker_init_fn_and_adds_its_own(monkeypatch):
    monkeypatch.setenv("PL_SEED_WORKERS", "1")
    assert ingest.DataLoader([1], num_workers=1).worker_init_fn is None


class Rows(D.Dataset):
    """Draws for a few late samples, through a name that does not show it."""

    def __init__(self, draw):
        self.draw, self.calls = draw, 0

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.calls += 1
        return float(self.draw()) if self.draw and index in (150, 190) else 0.0


@pytest.mark.parametrize("draw", [random.random, np.random.random, torch.empty(()).uniform_])
def test_a_rare_draw_in_a_quick_dataset_is_seeded_for_its_sample(draw):
    def values(batch_size):
        return torch.cat([*ingest.DataLoader(Rows(draw), batch_size, seed=0)])

    assert values(20).count_nonzero() == 2
    assert values(20).equal(values(4))  # so small a batch is always seeded


def test_a_quick_dataset_without_draws_is_fetched_once_and_hardly_seeded(monkeypatch):
    seeds, seed = [], np.random.seed
    monkeypatch.setattr(np.random, "seed", lambda key: seeds.append(key) or seed(key))
    list(ingest.DataLoader(rows := Rows(None), 40))
    assert rows.calls == 200 and len(seeds) < 120
