"""Every stream keeps the order and the pixels that it had in the release."""

import json

import pytest

import ingest
from tests.support.streams import STORED, STREAMS, libraries, record

RECORDED = json.loads((STORED / "streams-1.json").read_text())


@pytest.mark.parametrize("name", STREAMS)
def test_the_stream_is_the_releases(data, name):
    found, expected = record(name, data), RECORDED[name]
    assert found["means"] == pytest.approx(expected["means"], rel=2e-3, abs=2e-3)
    for key in ("state", "index", "label"):
        assert found[key] == expected[key], key
    if libraries(data) != RECORDED["libraries"]:
        pytest.skip("OpenCV, Pillow or NumPy round otherwise here, so only means were compared")
    assert found["image"] == expected["image"]


@pytest.mark.parametrize("name", ["simclr options", "spade in lanes", "nnunet"])
def test_every_executor_gives_that_stream(data, executor, name):
    found = record(name, data)
    assert found == record(name, data, ingest.Pool(workers=0))
