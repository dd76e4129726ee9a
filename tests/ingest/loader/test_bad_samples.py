import shutil
import threading

import numpy as np
import pytest

import ingest
from tests.support.helpers import SMALL, SMALL_EVAL, ids_of, ranks, render

pytestmark = pytest.mark.usefixtures("executor")


@pytest.fixture
def folder(photos, tmp_path):
    return shutil.copytree(photos, tmp_path / "photos")


@pytest.fixture
def bad(folder):
    """Three bad files among the 100 good ones."""
    jpeg = (folder / "class0/000.jpg").read_bytes()
    files = {
        folder / "class0/empty.jpg": b"",
        folder / "class1/page.jpg": b"<!DOCTYPE html><title>404</title>",
        folder / "class2/cut.jpg": jpeg[: len(jpeg) // 2],
    }
    for path, content in files.items():
        path.write_bytes(content)
    return [str(path) for path in files]


def test_by_default_a_bad_sample_raises_with_its_path_at_its_own_step(folder, bad):
    with ingest.Loader(ingest.open(folder), SMALL_EVAL, batch_size=10) as loader:
        for step, name, reason in zip(
            (2, 5, 7), bad, ("empty", "DOCTYPE", "cut short"), strict=True
        ):
            with pytest.raises(ingest.SampleError, match=f"{reason}.*max_errors") as caught:
                list(loader)
            assert type(caught.value) is ingest.SampleError and name in str(caught.value)
            assert (caught.value.name, loader.step) == (name, step)
            loader.set_epoch(0, step=step + 1)


def test_max_errors_loses_only_the_bad_and_keeps_steps_equal(folder, bad):
    source = ingest.open(folder)
    with ranks(3, source, SMALL, batch_size=4, last="short", max_errors=3) as loaders:
        for _ in range(3):
            epochs = [list(loader) for loader in loaders]
            assert [len(batches) for batches in epochs] == [9, 9, 9]
            seen = [source.name(i) for batches in epochs for i in ids_of(batches) if i >= 0]
            assert sorted(seen + bad) == sorted(map(source.name, range(103)))
        assert {error.name for loader in loaders for error in loader.errors} == set(bad)
        assert all(error.reason for loader in loaders for error in loader.errors)


def test_a_skipped_row_copies_the_first_good_row_or_is_zero(folder, bad):
    source = ingest.open(folder).select([25, 51, 25, 77, 0, 99])
    with ingest.Loader(source, SMALL_EVAL, batch_size=3, max_errors=4) as loader:
        all_bad, mixed = loader
    assert all_bad["index"].tolist() == [-1] * 3 and all_bad["label"].tolist() == [-100] * 3
    assert all_bad["image"].shape == (3, 3, 16, 16) and not all_bad["image"].any()
    assert (mixed["index"].tolist(), mixed["mask"].tolist()) == ([-1, 4, 5], [False, True, True])
    assert np.array_equal(mixed["image"], render(source, SMALL_EVAL, [4, 4, 5]))
    assert mixed["label"].tolist() == [-100, 0, 3]


def test_one_error_over_the_budget_raises(folder, bad):
    with ingest.Loader(ingest.open(folder), SMALL_EVAL, batch_size=10, max_errors=2) as loader:
        with pytest.raises(ingest.SampleError, match=r"cut\.jpg.*already skipped max_errors=2"):
            list(loader)
        assert [error.name for error in loader.errors] == bad[:2]


def test_a_source_with_no_good_sample(folder, bad):
    source = ingest.open(folder).select([25, 51])
    shape = SMALL_EVAL(ingest.open(folder)[0])["image"].shape
    with ingest.Loader(source, SMALL_EVAL, batch_size=1, max_errors=9) as loader:
        rows = [(b["image"].shape[1:], b["image"].any(), b["label"][0]) for b in loader]
    assert rows == [(shape, False, -100)] * 2 and len(loader.errors) == 2
    faulty = ingest.Recipe([ingest.transforms.Map(lambda sample, rng: 1 / 0)])
    with pytest.raises(ingest.SampleError, match="No other sample"):
        list(ingest.Loader(source, faulty, batch_size=1, max_errors=9))


def test_a_storage_failure_is_retried_then_raised_and_never_skipped(folder):
    source = ingest.open(folder)
    path, aside = folder / "class3/099.jpg", folder / "aside"
    path.rename(aside)
    with ingest.Loader(source, SMALL_EVAL, batch_size=10, max_errors=9) as loader:
        with pytest.raises(ingest.SourceError, match=r"099\.jpg: No such file"):
            list(loader)
        assert not loader.errors
        threading.Timer(0.3, aside.rename, [path]).start()
        assert len(render(source, SMALL_EVAL, [99])) == 1
        loader.load_state_dict(loader.state_dict())
        assert ids_of(loader) == list(range(90, 100))
