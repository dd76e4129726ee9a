"""A format is one file and one line, and the best reading of a location wins."""

import zipfile
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

import ingest
from ingest.sources import registry
from ingest.sources.catalog import Catalog, load_now
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.readers.row_by_row import read_rows
from tests.support.helpers import SMALL_EVAL


@dataclass
class ZipReader:
    path: str

    def __call__(self, ticket):
        with zipfile.ZipFile(self.path) as archive:

            def read(row):
                return {"image": archive.read(ticket["__member"][row].as_py())}

            return read_rows(ticket, read, {"image": pa.large_binary()}, None)


class Zipped(Catalog):
    """`<split>.zip`, whose members are called `<label>/<number>`."""

    def __init__(self, request, folder):
        self.setup, self.path = request.setup, f"{folder}/{request.split}.zip"
        with zipfile.ZipFile(self.path) as archive:
            self.members = np.array(archive.namelist())

    def __len__(self):
        return len(self.members)

    def name(self, i):
        return f"{self.path}#{self.members[i]}"

    def locate(self, ids, load=load_now):
        labels = np.array([int(member[0]) for member in self.members[ids]], np.int64)
        return pa.table({"__member": pa.array(self.members[ids], pa.string()), "label": labels})

    def reader(self):
        return ZipReader(self.path)

    def identify(self):
        return [self.members.tobytes()]

    def version(self):
        return self.fingerprint


def zips(name, evidence):
    def recognise(place):
        if splits := [file.removesuffix(".zip") for file in place.files if file.endswith(".zip")]:
            opener = partial(Zipped, place.request, place.path)
            yield Reading(name, evidence, f"{name} sees zip files", opener, splits.copy)

    return Format((name,), recognise)


@pytest.fixture
def zipped(samples, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "FORMATS", [*registry.FORMATS, zips("zips", Evidence.LAYOUT)])
    with zipfile.ZipFile(tmp_path / "train.zip", "w") as archive:
        for number, (data, label) in enumerate(samples[::10]):
            archive.writestr(f"{label}/{number}", data)
    return tmp_path


def test_a_format_registered_from_outside_loads(zipped, source):
    opened = ingest.open(zipped, split="train")
    assert (opened.format, opened.reason) == ("zips", "zips sees zip files")
    assert {*ingest.splits(zipped)} == {"train"}
    with (
        ingest.Loader(opened, SMALL_EVAL, batch_size=4) as ours,
        ingest.Loader(source.select(range(0, 100, 10)), SMALL_EVAL, batch_size=4) as folders,
    ):
        for batch, expected in zip(ours, folders, strict=True):
            assert all(np.array_equal(batch[key], expected[key]) for key in ("image", "label"))


def test_the_best_reading_wins_and_two_good_ones_are_named(zipped):
    registry.FORMATS.insert(0, zips("weaker", Evidence.SERIES))
    assert ingest.open(zipped, split="train").format == "zips"
    registry.FORMATS.append(zips("rival", Evidence.LAYOUT))
    with pytest.raises(ingest.SourceError, match=r"format='zips' because zips.*format='rival' be"):
        ingest.open(zipped, split="train")
    assert ingest.open(zipped, split="train", format="weaker").format == "weaker"
