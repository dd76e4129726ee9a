"""Every stream keeps the release's order and labels, and has the same pixels on every processor."""

import json
import sys

import pytest

import ingest
from actors.core import library
from tests.support.processes import run
from tests.support.streams import LATER_STREAMS, STORED, STREAMS, record

RELEASED = json.loads((STORED / "streams-1.json").read_text())
PIXELS = json.loads((STORED / "pixels-2.json").read_text())


@pytest.mark.parametrize("name", STREAMS)
def test_the_stream_is_the_releases_but_for_rounding(data, name):
    found, expected = record(name, data, ingest.Pool(workers=0)), RELEASED[name]
    assert found["means"] == pytest.approx(expected["means"], rel=2e-3, abs=2e-3)
    for key in ("state", "index", "label"):
        assert found[key] == expected[key], key
    assert found["image"] == PIXELS[name]


@pytest.mark.parametrize("name", LATER_STREAMS)
def test_the_pixels_are_the_recorded_ones(data, name):
    assert record(name, data, ingest.Pool(workers=0))["image"] == PIXELS[name]


@pytest.mark.parametrize("bits", [0, 256], ids=["portable", "AVX2"])
@pytest.mark.parametrize("name", ["simclr", "spade", "policies"])
def test_the_pixels_are_the_same_with_narrower_vectors(data, name, bits):
    library.load().cpu_limit_vectors(bits)
    try:
        assert record(name, data, ingest.Pool(workers=0))["image"] == PIXELS[name]
    finally:
        library.load().cpu_limit_vectors(512)


@pytest.mark.slow
def test_the_pixels_are_the_same_where_no_library_has_wide_vectors(data):
    script = (
        "import runpy; from actors.core import library; library.load().cpu_limit_vectors(0);"
        "runpy.run_module('tests.support.streams', run_name='__main__')"
    )
    plain = {
        "OPENCV_CPU_DISABLE": "AVX512-SKX,AVX2,FMA3,FP16,AVX",
        "OPENCV_IPP": "disabled",
        "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR",
        "JSIMD_FORCENONE": "1",
    }
    done = run(sys.executable, "-c", script, data, **plain)
    assert json.loads(done.stdout) == PIXELS


@pytest.mark.parametrize("name", ["simclr options", "spade in lanes", "nnunet"])
def test_every_executor_gives_that_stream(data, executor, name):
    found = record(name, data)
    assert found == record(name, data, ingest.Pool(workers=0))
