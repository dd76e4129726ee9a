"""Packs of videos."""

import io
import shutil
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest

av = pytest.importorskip("av")

import ingest  # noqa: E402
from ingest import tools  # noqa: E402
from ingest.sources.readers.files import FileCatalog  # noqa: E402
from tests.support.videos import decoded, write_classes, write_video  # noqa: E402

RECIPE = ingest.recipes.video(size=16, frames=4)


def batch_of(source):
    with ingest.Loader(source, RECIPE, batch_size=len(source)) as loader:
        return next(iter(loader))


def test_videos_are_packed_as_they_are(tmp_path):
    folder = write_classes(tmp_path / "set", 3)
    write_video(folder / "class0/a.ts", "h264.ts")
    result = tools.pack(str(folder), str(tmp_path / "pack"))
    assert result["lossless"] and "psnr" not in result
    source, pack = ingest.open(folder), ingest.open(tmp_path / "pack")
    assert (pack.fingerprint, pack.classes) == (source.fingerprint, source.classes)
    expected, found = batch_of(source), batch_of(pack)
    assert all(np.array_equal(expected[name], found[name]) for name in expected)
    shard = tmp_path / "pack/shard-00000.arrow"
    data = bytearray(shard.read_bytes())
    data[data.index((folder / "class0/0.mp4").read_bytes()) + 2000] ^= 1
    shard.write_bytes(data)
    with pytest.raises(ingest.SampleError, match=r"class0/0\.mp4: it does not match its checksum"):
        batch_of(ingest.open(tmp_path / "pack"))


def test_reencoding_keeps_frames_times_and_shapes_and_reports_its_quality(tmp_path):
    def turn_and_widen(stream):
        stream.set_display_rotation(90, hflip=True)
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.colorspace, stream.color_range = 1, 2

    folder = tmp_path / "set"
    write_video(folder / "a.mp4", setup=turn_and_widen, times=[*range(9), *range(20, 60, 2)])
    write_video(folder / "b.webm", "vp9.webm", sides=(33, 47), count=1)
    write_video(folder / "c.avi", "mpeg4.avi")
    result = tools.pack(*(places := (str(folder), str(tmp_path / "pack"))), reencode=True)
    source, pack, qualities = ingest.open(folder), ingest.open(tmp_path / "pack"), []
    by_time = ingest.Recipe([ingest.transforms.UniformClips(9, fps=5)])
    for i in range(3):
        video = pa.ipc.open_file(tmp_path / f"pack/shard-0000{i}.arrow").read_all()["video"][0]
        errors = decoded(io.BytesIO(video.as_py()), False) - decoded(source.name(i), False).astype(
            int
        )
        qualities.append(10 * np.log10(255**2 / np.square(errors).mean()))
        assert np.abs(pack[i]["video"] - source[i]["video"].astype(int)).mean() < 5
        assert np.array_equal(by_time(pack[i])["frames"], by_time(source[i])["frames"])
    assert not result["lossless"] and min(qualities) > 30
    assert result["psnr"] == {
        "mean": pytest.approx(np.mean(qualities)),
        "least": pytest.approx(min(qualities)),
        "worst": source.name(np.argmin(qualities)),
    }
    assert tools.pack(*places, reencode=True) == {**result, "written": 0}
    tools.pack(str(folder), str(tmp_path / "small"), reencode=True, max_side=48)
    sizes = ingest.open(tmp_path / "small").catalog.listed_sizes()
    assert sizes.tolist() == [[48, 24], [33, 47], [32, 48]]


@pytest.mark.parametrize("reencode", [False, True])
def test_segments(tmp_path, monkeypatch, reencode):
    path = write_video(tmp_path / "set/a.mp4")
    with monkeypatch.context() as patch:
        patch.setattr(FileCatalog, "segments", np.array([[0.6, 1.0]]))
        tools.pack(str(path.parent), str(tmp_path / "pack"), reencode=reencode)
    error = np.abs(ingest.open(tmp_path / "pack")[0]["video"] - decoded(path)[15:25].astype(int))
    assert error.mean() < 4 if reencode else not error.any()


def test_what_cannot_be_packed(tmp_path, photos):
    folder = str(write_classes(tmp_path / "set", 2))
    with pytest.raises(ingest.ConfigError, match="only be shrunk with reencode=True"):
        tools.pack(folder, str(tmp_path / "a"), max_side=32)
    with pytest.raises(ingest.ConfigError, match="is for videos"):
        tools.pack(str(photos), str(tmp_path / "b"), reencode=True)
    shutil.copy(__file__, tmp_path / "set/class0/bad.mp4")
    with pytest.raises(ingest.SampleError, match=r"bad\.mp4: it is no MP4"):
        tools.pack(folder, str(tmp_path / "c"))
