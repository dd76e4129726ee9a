"""Re-encodes a video so that any clip of it is cheap to decode."""

import io
import math
from fractions import Fraction
from typing import Any

import cv2

from actors.codecs.video import ffmpeg
from actors.codecs.video.decoder import Clip
from actors.codecs.video.index import FrameTimes, VideoStream
from actors.codecs.video.indexing import make_index

_OPTIONS = {
    "preset": "fast",
    "crf": "20",
    "tune": "fastdecode",
    # Keyframes are close together, and seven frames in eight are ones that nothing refers to.
    "x264-params": "keyint=33:scenecut=0:bframes=7:b-adapt=0:b-pyramid=none:ref=1",
}
_TICK = Fraction(1, 1_000_000)
_BT709, _LIMITED_RANGE = 1, 1
_LEAST_ERROR = 1e-4


def reencoded(video: Clip, frames: range, max_side: int | None) -> tuple[bytes, float]:
    """Returns an MP4 of these frames at their times, and its PSNR in dB, over all RGB values."""
    stream, times = video.video.stream, FrameTimes(video.video.frames)
    (height, width), square_width = stream.stored_sides, stream.square_width
    if max_side and (shrink := max_side / max(height, square_width)) < 1:
        height, width = (max(1, int(side * shrink) // 2) * 2 for side in (height, square_width))
        square_width = width
    layout = "yuv444p" if height % 2 or width % 2 else "yuv420p"
    av, file = ffmpeg.pyav(), io.BytesIO()
    reformatter = av.video.reformatter.VideoReformatter()
    rate = _rate(times, frames)
    with ffmpeg.failing_as("it cannot be re-encoded"), av.open(file, "w", "mp4") as container:
        target = container.add_stream("libx264", rate, _OPTIONS, width=width, height=height)
        target.pix_fmt, target.thread_count = layout, 1
        target.time_base = target.codec_context.time_base = _TICK
        target.codec_context.sample_aspect_ratio = Fraction(square_width, width)
        target.set_display_matrix(_display_matrix(stream))
        for number, stored in zip(frames, video.stored_frames(frames), strict=True):
            colour = {"dst_colorspace": _BT709, "dst_color_range": _LIMITED_RANGE}
            colour = colour if stored.format.is_rgb else {}
            frame = reformatter.reformat(stored, width, height, layout, threads=1, **colour)
            if number == frames[0]:
                target.colorspace, target.color_range = frame.colorspace, frame.color_range
            frame.pts, frame.time_base = times[number] - times[frames[0]], _TICK
            frame.pict_type = av.video.frame.PictureType.NONE
            container.mux(target.encode(frame))
        container.mux(target.encode())
    data = file.getvalue()
    made = Clip(make_index(file, len(data)), memoryview(data))
    return data, _psnr(video.frames(frames, (height, width)), made.frames(range(len(frames))))


def _rate(times: FrameTimes, frames: range) -> int:
    seconds = (times[frames[-1]] - times[frames[0]]) * _TICK
    return max(1, round((len(frames) - 1) / seconds)) if seconds else 25


def _display_matrix(stream: VideoStream) -> list[int]:
    is_transposed, *flips = stream.turn
    down, across = (-65536 if flip else 65536 for flip in flips)
    a, b, c, d = (0, down, across, 0) if is_transposed else (across, 0, 0, down)
    return [a, b, 0, c, d, 0, 0, 0, 1 << 30]


def _psnr(originals: Any, copies: Any) -> float:
    pairs = zip(originals, copies, strict=True)
    errors = [cv2.norm(one, other, cv2.NORM_L2SQR) / one.size for one, other in pairs]
    return 10 * math.log10(255**2 / max(sum(errors) / len(errors), _LEAST_ERROR))
