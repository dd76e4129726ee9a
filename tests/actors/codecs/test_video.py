"""The index and the decoder, against a decode from the file's start."""

import io
from fractions import Fraction

import numpy as np
import pytest

av = pytest.importorskip("av")

import ingest  # noqa: E402
from actors.blocks.failures import BadSample  # noqa: E402
from actors.codecs.video import Clip, VideoIndex, byte_range, indexing, make_index  # noqa: E402
from actors.codecs.video.index import FrameTimes, PagedColumns  # noqa: E402
from tests.support.videos import KINDS, decoded, remux, scene, write_video  # noqa: E402


def index_of(data):
    return VideoIndex.parse(make_index(io.BytesIO(data), len(data)).serialised())


def frames_from_their_range(data, index, numbers):
    start, end = byte_range(index, numbers)
    return np.stack([*Clip(index, memoryview(data)[start:end], start).frames(numbers)])


def assert_exact(path, clips=20):
    data, expected, rng = path.read_bytes(), decoded(path), np.random.default_rng(0)
    index, count = index_of(data), len(expected)
    assert (index.frames.rows, *index.sides) == expected.shape[:3]
    drawn = [range(rng.integers(count), count, rng.integers(1, 15))[:6] for _ in range(clips)]
    for numbers in (range(count), *drawn):
        found = frames_from_their_range(data, index, numbers)
        assert np.array_equal(found, expected[numbers]), (path.name, numbers)
    return index


@pytest.mark.parametrize("kind", KINDS)
def test_every_container_and_codec_gives_the_frames_of_a_full_decode(tmp_path, kind):
    index = assert_exact(write_video(tmp_path / kind, kind))
    if kind != "refresh.mp4":  # which has no keyframe but the first
        start, end = byte_range(index, [27])
        assert end - start < index.size / 2


def stamped_in_stored_order(packets):
    for packet, stamp in zip(packets, sorted(p.pts for p in packets), strict=True):
        packet.pts = packet.dts = stamp
    return packets


def with_a_hidden_start(packets):
    for packet in packets:
        packet.pts, packet.dts = (
            packet.pts - 15 * packet.duration,
            packet.dts - 15 * packet.duration,
        )
    return packets


@pytest.mark.parametrize(
    "kind, target, change",
    [
        ("h264.mp4", "a.mp4", stamped_in_stored_order),
        ("h264.mp4", "a.mp4", with_a_hidden_start),
        ("open_gop.mp4", "a.mp4", with_a_hidden_start),
        ("open_gop.mp4", "a.mkv", lambda packets: packets[9:]),
        ("h264.ts", "a.ts", lambda packets: packets[5:]),
        ("hevc.mp4", "a.mkv", lambda packets: packets[9:]),
    ],
)
def test_frames_are_exact_whatever_the_timestamps_and_the_start(tmp_path, kind, target, change):
    assert_exact(remux(write_video(tmp_path / kind, kind), tmp_path / target, change))


def test_fragments_and_joined_recordings(tmp_path):
    assert_exact(write_video(tmp_path / "a.mp4", movflags="frag_keyframe+empty_moov"))
    flags = {"mpegts_flags": "initial_discontinuity"}
    parts = [write_video(tmp_path / f"{n}.ts", "h264.ts", 48, seed=n, **flags) for n in (0, 1)]
    (tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert assert_exact(tmp_path / "joined.ts").frames.rows == 96


def test_times_follow_a_variable_rate(tmp_path):
    times = [*range(10), *range(30, 60, 3), *range(60, 70)]
    for name in "a.mp4", "a.mkv", "a.ts":
        index = assert_exact(write_video(tmp_path / name, times=times), clips=3)
        assert [FrameTimes(index.frames)[n] for n in range(30)] == [40_000 * time for time in times]


def test_a_table_gives_any_rows_across_its_pages():
    rng = np.random.default_rng(0)
    columns = rng.integers(-(1 << 40), 1 << 40, (3, 7000))
    table = PagedColumns.of(*columns)
    for start, stop in [(0, 7000), (2047, 2049), (2048, 4096), (6999, 7000)]:
        assert np.array_equal(table.between(start, stop), columns[:, start:stop])


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_frames_are_upright(tmp_path, degrees, is_mirrored):
    def turn(stream):
        stream.set_display_rotation(degrees, hflip=is_mirrored)

    data = write_video(tmp_path / "a.mp4", count=2, setup=turn).read_bytes()
    expected = np.rot90(scene(0), degrees // 90)[:, :: -1 if is_mirrored else 1]
    (found,) = frames_from_their_range(data, index_of(data), [0])
    assert np.abs(found.astype(int) - expected).mean() < 8


def test_wide_pixels_become_square(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    path = write_video(tmp_path / "a.mp4", count=3, setup=widen)
    found = ingest.open(path)[0]["video"]
    assert found.shape == (3, 64, 144, 3) and np.abs(found.astype(int) - decoded(path)).max() <= 1


@pytest.mark.parametrize("name, codec", [("a.mp4", "libx264"), ("a.mkv", "mpeg4")])
@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize(
    "matrix, red, blue", [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)]
)
def test_colours_follow_the_matrix_and_the_range(tmp_path, name, codec, is_full, matrix, red, blue):
    """MPEG-4 leaves them to the container."""
    planes = np.repeat(np.uint8([100, 100, 100, 100, 90, 180]), 8 * 32).reshape(48, 32)
    with av.open(tmp_path / name, "w") as container:
        stream = container.add_stream(codec, 25, width=32, height=32)
        stream.colorspace, stream.color_range = matrix, 1 + is_full
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        container.mux(stream.encode())
    y, u, v = (100, -38, 52) if is_full else np.array([84 / 219, -38 / 224, 52 / 224]) * 255
    r, b = y + 2 * (1 - red) * v, y + 2 * (1 - blue) * u
    expected = r, (y - red * r - blue * b) / (1 - red - blue), b
    data = (tmp_path / name).read_bytes()
    assert np.abs(frames_from_their_range(data, index_of(data), [0]) - expected).max() < 3


@pytest.mark.parametrize("kind", ["h264.mp4", "h264.mkv", "vp9.webm", "mpeg4.avi", "h264.ts"])
def test_a_cut_file_gets_no_index(tmp_path, kind):
    options = {"movflags": "faststart"} if kind == "h264.mp4" else {}
    data = write_video(tmp_path / kind, kind, **options).read_bytes()
    for size in (0, 3, 100, *np.random.default_rng(0).integers(len(data), size=20)):
        with pytest.raises(BadSample):
            index_of(data[: size - (size and size % 188 == 0)])


@pytest.mark.parametrize("kind", ["h264.mp4", "h264.mkv", "hevc.mp4", "mpeg4.avi", "h264.ts"])
@pytest.mark.parametrize("is_noise", [False, True])
def test_overwritten_packets_are_found_whichever_clip_is_drawn(tmp_path, kind, is_noise):
    data, rng = write_video(tmp_path / kind, kind).read_bytes(), np.random.default_rng(0)
    offsets = index_of(data).packets.between(0, 40)[0]
    for first in range(3, 36, 4):
        start, end = offsets[first] + 9, offsets[first + 2] + 9
        damage = rng.bytes(end - start) if is_noise else bytes(end - start)
        with pytest.raises(BadSample, match="damaged"):
            index_of(data[:start] + damage + data[end:])


def test_other_files_are_refused_and_playlists_are_not_followed(tmp_path):
    video = write_video(tmp_path / "a.ts", "h264.ts")
    playlists = f"ffconcat version 1.0\nfile {video}\n", f"#EXTM3U\n#EXTINF:1,\n{video}\n"
    for text in ("<html>Not found</html>", *playlists):
        with pytest.raises(BadSample, match="no MP4, MOV"):
            index_of(text.encode())


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "MOST_FRAMES", 30)
    for name in "a.mp4", "a.mkv":
        with pytest.raises(BadSample, match="limit of 30 frames"):
            index_of(write_video(tmp_path / name).read_bytes())
    with av.open(tmp_path / "huge.mp4", "w") as container:
        stream = container.add_stream(
            "libx264", 25, {"preset": "ultrafast"}, width=8200, height=4400
        )
        container.mux(
            stream.encode(av.VideoFrame.from_ndarray(np.zeros((6600, 8200), "u1"), "yuv420p"))
        )
        container.mux(stream.encode())
    with pytest.raises(BadSample, match="limit of 8192×4320"):
        index_of((tmp_path / "huge.mp4").read_bytes())
