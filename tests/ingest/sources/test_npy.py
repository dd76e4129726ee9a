"""NumPy's files and lists in cells are read without `ast`, which fails among threads."""

import ast
import io
import json

import numpy as np
import pytest

import ingest
from actors.blocks.failures import BadSample
from ingest.sources.readers import npy
from tests.support.helpers import stored
from tests.support.layouts import labels_of, png, tar, write


def saved(array, version=None):
    np.lib.format.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("dtype", ["u1", "<f2", ">i4", "f8", "?", "c8", "U3"])
def test_it_reads_what_numpy_writes(version, dtype):
    rng = np.random.default_rng(0)
    for axes in range(5):
        array = np.array(rng.integers(99, size=rng.integers(4, size=axes)), dtype)
        for ordered in array, array.T:
            found = npy.array_in(memoryview(saved(ordered, version)))
            np.testing.assert_array_equal(found, ordered, strict=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a NumPy file"),
        (saved(np.zeros(9))[:-1], "cut short"),
        (saved(np.array([{}])), "holds object"),
        (saved(np.zeros(1, "i4,f4")), "plain values"),
        (saved(np.zeros(1)).replace(b"<f8", b"<f3"), "no type"),
        (saved(np.zeros(10)).replace(b"10,", b"-1,"), "plain values"),
    ],
    ids=range(6),
)
def test_other_files_are_bad_samples(data, message):
    with pytest.raises(BadSample, match=message):
        npy.array_in(memoryview(data))


def test_no_reader_calls_ast(tmp_path, monkeypatch):
    names = ["it's", 'a "b"', "é\\,]", "猫\xa0x"]
    cells = [repr(names), json.dumps(names), str(np.array(names))]
    members = {}
    for n, cell in enumerate(cells):
        members |= {f"{n}.png": png(), f"{n}.cls": cell.encode(), f"{n}.npy": saved(np.arange(2))}
    write(tmp_path, {"a.tar": tar(members)})
    monkeypatch.delattr(ast, "literal_eval")
    source = ingest.open(tmp_path, columns=["npy"])
    classes = sorted(name.replace("\xa0", " ") for name in names)
    assert (source.classes, labels_of(source)) == (classes, [[1] * 4] * 3)
    assert [row.tolist() for row in stored(source)["npy"]] == [[0, 1]] * 3
