"""A video, of which a sample takes a clip: T,H,W,C pixels, or a range of a file's bytes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, cast

import numpy as np
import pyarrow as pa

from actors.blocks import Cell
from actors.blocks.failures import BadSample
from actors.codecs.video import Clip, VideoIndex
from actors.codecs.video.ffmpeg import decoder_bytes
from actors.codecs.video.index import FrameTimes
from actors.kinds.base import ArrayLibrary, Media, RawArray, Settings
from actors.operations import Canvas, Sides, Timeline

VIDEO, FRAMES, CLIP = "video", "frames", "clip"
NOTES = pa.struct(
    {
        "index": pa.large_binary(),
        "offset": pa.int64(),
        "segment": pa.list_(pa.float64()),
        CLIP: pa.int64(),
    }
)
"""The file's index, where the bytes that were read start, the sample's seconds, and its clip."""


class Video(Media):
    """A video. It has two dimensions, since transforms see the sides of one frame."""

    name, samples, axes, dimensions, is_large = VIDEO, "videos", "T,H,W,C", 2, True

    def open(self, cell: Cell, settings: Settings) -> tuple[Clip | RawArray, Canvas]:
        if isinstance(frames := cell.value, np.ndarray):
            canvas = Canvas(*frames.shape[1:3])
            canvas.timeline = Timeline(range(len(frames)), clip=(cell.notes or {}).get(CLIP, 0))
            canvas.is_normalised = settings.finds_white
            return RawArray(frames), canvas
        index = VideoIndex.parse(cell.notes["index"])
        canvas = canvas_of(index, cell.notes)
        canvas.is_normalised = settings.finds_white
        return Clip(index, frames, cell.notes["offset"]), canvas

    def finish(self, values: Any, real: int, settings: Settings, library: ArrayLibrary) -> Any:
        """Finishes each clip as one tall image."""
        rows, frames, height, *rest = values.shape
        tall = super().finish(values.reshape(rows, -1, *rest), real, settings, library)
        if settings.channel_axis == 1:
            return tall.reshape(rows, rest[1], frames, height, rest[0])
        return tall.reshape(values.shape)


def canvas_of(index: VideoIndex, notes: Mapping[str, Any]) -> Canvas:
    times = cast(Sequence[int], FrameTimes(index.frames))
    timeline = Timeline(range(len(times)), times, notes[CLIP])
    if notes["segment"]:
        start, end = notes["segment"]
        if not (timeline := timeline.between(start, end)).frames:
            raise BadSample(
                f"it has no frames from {start:g} to {end:g} s: its last is at "
                f"{times[len(times) - 1] / 1e6:g} s"
            )
    canvas = Canvas(*index.sides)
    canvas.timeline = timeline
    return canvas


def frames_of(content: Clip | RawArray, numbers: Sequence[int]) -> Iterator[np.ndarray]:
    """Yields a read-only frame for each of the numbers, which may repeat but never fall."""
    counts = {number: len([*same]) for number, same in groupby(numbers)}
    if isinstance(content, RawArray):
        frames: Iterator[np.ndarray] = (content.values[number] for number in counts)
    else:
        frames = content.frames([*counts])
    for frame, count in zip(frames, counts.values(), strict=True):
        frame.flags.writeable = False
        yield from [frame] * count


def sides_of(content: Clip | RawArray) -> Sides:
    return content.video.sides if isinstance(content, Clip) else content.values.shape[1:3]


def peak_bytes(content: Clip | RawArray, frames: int, sides: Sides) -> int:
    """Estimates the memory for making this many frames of these sides."""
    return decoder_bytes(*sides_of(content)) + 3 * frames * math.prod(sides)
