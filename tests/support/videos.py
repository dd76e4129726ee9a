"""Writes small videos, and decodes videos from their start as the reference."""

from fractions import Fraction
from functools import cache

import av
import numpy as np
from PIL import Image

X264 = "libx264", "x264-params"
X265 = "libx265", "x265-params"
GROUPS = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"
KINDS = {
    "h264.mp4": (*X264, GROUPS),
    "h264.mov": (*X264, "keyint=12:bframes=0:slices=2"),
    "h264.mkv": (*X264, GROUPS),
    "h264.avi": (*X264, GROUPS),
    "h264.ts": (*X264, GROUPS),
    "h264.m2ts": (*X264, GROUPS),
    "open_gop.mp4": (*X264, f"{GROUPS}:open-gop=1"),
    "open_gop.ts": (*X264, f"{GROUPS}:open-gop=1"),
    "refresh.mp4": (*X264, "keyint=12:intra-refresh=1:bframes=0"),
    "interlaced.mp4": (*X264, f"{GROUPS}:tff=1"),
    "hevc.mp4": (*X265, f"{GROUPS}:log-level=none:pools=none"),
    "hevc.ts": (*X265, f"{GROUPS}:log-level=none:pools=none"),
    "layers.mkv": (*X265, f"{GROUPS}:log-level=none:pools=none:temporal-layers=3"),
    "vp9.webm": ("libvpx-vp9", "cpu-used", "5"),
    "vp8.webm": ("libvpx", "cpu-used", "5"),
    "av1.mkv": ("libsvtav1", "preset", "12"),
    "av1.mp4": ("libsvtav1", "preset", "12"),
    "mpeg4.avi": ("mpeg4", "bf", "2"),
    "mpeg4.mp4": ("mpeg4", "bf", "2"),
    "mpeg2.ts": ("mpeg2video", "bf", "2"),
    "mjpeg.avi": ("mjpeg", "strict", "-2"),
    "prores.mov": ("prores", "profile", "0"),
}
"""For each file's name, an encoder and one of its options."""


@cache
def _photograph():
    from sklearn.datasets import load_sample_images

    return load_sample_images().images[0]


def scene(number, sides=(64, 96), seed=0):
    """A frame of a pan over a photograph. No two are alike."""
    top, left = (100 + 7 * seed + number // 2) % 150, (31 * seed + 2 * number) % 290
    return np.ascontiguousarray(_photograph()[top:, left:][: sides[0], : sides[1]])


def write_video(
    path, kind="h264.mp4", count=40, sides=(64, 96), seed=0, times=None, setup=None, **options
):
    """`times` are in 25ths of a second, and `setup` may change the stream before it is opened."""
    path.parent.mkdir(parents=True, exist_ok=True)
    codec, option, value = KINDS[kind]
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 25, {"g": "12", option: value})
        stream.height, stream.width = sides
        stream.pix_fmt = "yuv422p10le" if codec == "prores" else "yuv420p"
        stream.thread_count = 1
        if setup:
            setup(stream)
        for number, time in enumerate(times or range(count)):
            frame = av.VideoFrame.from_ndarray(scene(number, sides, seed))
            frame.pts, frame.time_base = time, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_classes(folder, count=6, frames=40):
    """Videos of several sizes and lengths, in two class folders."""
    for n in range(count):
        path = folder / f"class{n % 2}" / f"{n}.mp4"
        write_video(path, count=frames + 3 * n, sides=(48 + 16 * (n % 3), 80), seed=n)
    return folder


def remux(source, target, change=lambda packets: packets, **options):
    """Copies the first video stream's packets, after `change` has had the list of them."""
    with av.open(source) as given, av.open(target, "w", options=options) as made:
        stream = made.add_stream_from_template(given.streams.video[0])
        for packet in change([p for p in given.demux(video=0) if p.size]):
            packet.stream = stream
            made.mux(packet)
    return target


def write_long_video(path, repeats):
    """The packets of 48 frames, over and over. Returns the frames too."""
    short = write_video(path.with_name(f".{path.stem}.mp4"), count=48)

    def repeated(packets):
        for lap in range(repeats):
            for packet in packets:
                copy, shift = av.Packet(bytes(packet)), 48 * lap * packet.duration
                copy.pts, copy.dts = packet.pts + shift, packet.dts + shift
                copy.time_base, copy.is_keyframe = packet.time_base, packet.is_keyframe
                copy.duration = packet.duration
                yield copy

    return remux(short, path, repeated), decoded(short)


def decoded(path, is_square=True):
    """All frames of the first video stream, decoded in turn. Pillow makes their pixels square."""
    frames = []
    with av.open(path) as container:
        stream = container.streams.video[0]
        aspect = (stream.sample_aspect_ratio or 1) if is_square else 1
        for frame in container.decode(stream):
            image = Image.fromarray(frame.to_ndarray(format="rgb24", threads=1))
            image = image.resize((round(frame.width * aspect), frame.height), Image.BILINEAR)
            frames.append(np.rot90(image, frame.rotation // 90))
    return np.stack(frames)
