import shutil

import pytest
from PIL import Image

import ingest
from ingest.sources.wrappers.exclusion import Excluded, names_in

NAMES = [f"{split}/{n}.png" for split in ("train", "val") for n in ("a/0", "a/1", "a/a/1", "b/1")]


@pytest.fixture
def moved(tmp_path):
    for name in NAMES:
        (tmp_path / "new" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2)).save(tmp_path / "new" / name)
    return tmp_path / "new"


def left_out(root, exclude):
    """Opened from the root and from each split's own folder, which must agree."""
    results = []
    for opened in (lambda s: (root, s)), (lambda s: (root / s, None)):
        sources = [
            ingest.open(folder, split=split, exclude=exclude)
            for folder, split in map(opened, ("train", "val"))
        ]
        kept = {source.name(i) for source in sources for i in range(len(source))}
        results.append([name for name in NAMES if str(root / name) not in kept])
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize("old", ["/mnt/old/set", "s3://bucket/set"])
@pytest.mark.parametrize("name", NAMES)
def test_a_report_follows_the_data(moved, old, name):
    split = name.partition("/")[0]
    bad = [{"name": f"{old}/{name}", "split": split}]
    for location in ({}, {"location": old}, {"location": f"{old}/{split}"}):
        assert left_out(moved, {"bad": bad, **location}) == [name]
    assert left_out(moved, [f"{old}/{name}"]) == left_out(moved, [moved / name]) == [name]


def test_a_name_that_fits_nothing_is_reported_and_takes_no_other(moved, caplog):
    shutil.rmtree(moved / "train/a/a")
    assert len(ingest.open(moved / "train", exclude=[moved / "train/a/a/1.png"])) == 3
    assert "fits no sample" in caplog.text


def test_many_names_that_end_alike():
    """Comparing each with each would take hours."""
    names = [f"/data/{number}/image.png" for number in range(60_000)]
    excluded = Excluded(names_in(names[::2]), "/data", None)
    assert [*map(excluded.covers, names)] == [True, False] * 30_000
