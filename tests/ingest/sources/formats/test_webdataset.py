import io
import random
import tarfile

import numpy as np
import pytest
import webdataset

import ingest
from tests.support.helpers import pairs, stored


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def test_patterns_equal_webdatasets_reading(written, samples):
    pattern = f"{written('tar')}/s-{{0001..0003}}.tar"
    expected = list(webdataset.WebDataset(pattern, shardshuffle=False))
    source = ingest.open(pattern)
    assert pairs(source) == [(row["jpg"], int(row["cls"])) for row in expected]
    assert source.name(0) == f"{expected[0]['__url__']}#{expected[0]['__key__']}"
    assert source.classes is None
    assert pairs(ingest.open(written("tar") / "*.tar")) == samples
    assert len(ingest.open(sorted(written("tar").iterdir())[:2])) == 60
    with pytest.raises(ingest.SourceError, match=r"s-0004\.tar"):
        ingest.open(pattern.replace("0003", "0004"))


def test_members_in_any_order_and_case(samples, tmp_path):
    members = [("README.md", b"hello"), ("a/._0.jpg", b"resource fork")]
    for number, (data, label) in enumerate(samples[:20]):
        ending = ["jpg", "JPEG", "png"][number % 3]
        members += [(f"a/{number}.{ending}", data), (f"a/{number}.cls", b"%d\n" % label)]
    random.Random(0).shuffle(members)
    source = ingest.open(write_tar(tmp_path / "one.tar", members))
    numbers = [int(source.name(i).rpartition("/")[2]) for i in range(len(source))]
    assert sorted(numbers) == [*range(20)] and pairs(source) == [samples[n] for n in numbers]


def test_columns_and_labels_from_other_members(samples, tmp_path):
    with webdataset.TarWriter(str(tmp_path / "one.tar")) as writer:
        for number, name in enumerate(["NA", "007"]):
            extra = {"txt": name, "json": {"Age": number + 0.5}, "npy": np.eye(2), "pyd": {1}}
            writer.write({"__key__": name, "jpg": samples[number][0], **extra})
    found = stored(ingest.open(tmp_path, label="json.age", columns=["txt", "json", "npy"]))
    assert found["label"] == [0.5, 1.5] and found["txt"] == ["NA", "007"]
    assert found["json"][1] == {"Age": 1.5} and np.array_equal(found["npy"][0], np.eye(2))
    assert ingest.open(tmp_path, label="txt").classes == ["007", "NA"]
    with pytest.raises(ingest.SourceError, match="pickles"):
        ingest.open(tmp_path, columns=["pyd"])


def test_incomplete_samples(samples, tmp_path):
    data = samples[0][0]
    path = write_tar(tmp_path / "a.tar", [("0.jpg", data), ("0.cls", b"1"), ("1.cls", b"1")])
    with pytest.raises(ingest.SampleError, match=r"a\.tar#1: it has no member for 'image'"):
        stored(ingest.open(path))
    path = write_tar(tmp_path / "b.tar", [("0.jpg", data), ("0.cls", b"1"), ("1.jpg", data)])
    with pytest.raises(ingest.SourceError, match=r"b\.tar#1 has no value for 'cls'"):
        ingest.open(path)
    with pytest.raises(ingest.SourceError, match=r"0\.jpg twice"):
        ingest.open(write_tar(tmp_path / "c.tar", [("0.jpg", data)] * 2))


def test_a_tar_cut_between_members_or_with_a_damaged_header(samples, tmp_path):
    path = write_tar(tmp_path / "a.tar", [(f"{n}.jpg", bytes(512)) for n in range(3)])
    content = path.read_bytes()
    for damaged in (content[:2048], content[:1030] + b"?" + content[1031:], content * 2):
        path.write_bytes(damaged)
        with pytest.raises(ingest.SourceError, match=r"a\.tar: it is damaged or cut short after"):
            ingest.open(path)
