import shutil

import numpy as np
import pytest

import ingest
from tests.support.helpers import SMALL_EVAL


def sums():
    return lambda device: lambda batch: {"sum": batch["image"].sum(axis=(1, 2, 3), dtype=float)}


def test_each_sample_is_answered_once_in_order(source, executor):
    predictor = ingest.Predictor(sums(), SMALL_EVAL, device="cpu", workers=2)
    found = [*predictor.predict(source, batch_size=32)]
    assert np.concatenate([one.ids for one in found]).tolist() == [*range(100)]
    expected = [SMALL_EVAL(source[i])["image"].sum(dtype=float) for i in range(100)]
    assert np.allclose(np.concatenate([one.outputs["sum"] for one in found]), expected)


def test_bad_samples_are_named_and_batches_can_be_chosen(photos, tmp_path):
    source = ingest.open(shutil.copytree(photos, tmp_path / "set"))
    for sample in (5, 8, 9, 10, 11):
        with open(source.name(sample), "r+b") as file:
            file.write(b"spoilt")
    predictor = ingest.Predictor(sums(), SMALL_EVAL, device="cpu")
    source = ingest.open(tmp_path / "set")
    some, none = predictor.predict(source, batch_size=4, only=[1, 2])
    assert some.ids.tolist() == [4, 6, 7] and len(some.outputs["sum"]) == 3
    assert [error.name for error in some.errors] == [source.name(5)]
    assert not len(none.ids) and len(none.errors) == 4
    heights = source.scan(lambda sample: len(sample["image"]))
    assert heights[4] == len(source[4]["image"]) and heights[5].name == source.name(5)


def test_a_models_error_keeps_its_type(source):
    def load_model(device):
        raise ingest.ConfigError("no weights")

    with pytest.raises(ingest.ConfigError, match="no weights"):
        next(ingest.Predictor(load_model, SMALL_EVAL, device="cpu").predict(source, batch_size=4))
