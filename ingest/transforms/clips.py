"""The first step of a recipe for videos, which chooses the frames."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Self

from actors.blocks.failures import BadRecipe
from actors.kinds import Settings
from actors.kinds.schema import Schema
from actors.kinds.video import FRAMES
from actors.operations import Canvas, Operation, PickFrames, Timeline
from ingest import arguments
from ingest.errors import ConfigError
from ingest.transforms.base import SampleTransform
from ingest.transforms.rng import Rng

_MOST_FRAMES, _MOST_CLIPS = 4096, 1024


class _ClipChoice(SampleTransform):
    takes, picks_frames = ("videos",), True

    def __init__(self, frames: int, stride: int = 1, *, fps: float | None = None) -> None:
        self.frames = _count("frames", frames, _MOST_FRAMES)
        self.stride = arguments.integer("stride", stride, least=1)
        self.fps = None if fps is None else arguments.number("fps", fps, 1e-3, 1e3)
        if self.fps and self.stride != 1:
            raise ConfigError("fps takes the place of stride; pass only one of them")

    def bound(self, schema: Schema, classes: int) -> Self:
        if FRAMES in schema:
            raise ConfigError(f"batches use the name {FRAMES!r}; leave it out of columns=")
        return self

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        timeline = canvas.timeline
        assert timeline
        first = timeline.frames[0]
        last = timeline.frames[-1]
        steps = range(self.frames)
        if self.fps is None:
            room = max(0, last - first - steps[-1] * self.stride)
            start = first + self._skipped(room, timeline, rng)
            yield PickFrames([min(start + step * self.stride, last) for step in steps])
            return
        if timeline.times is None:
            raise BadRecipe("an array of frames has no times, so choose them by stride=, not fps=")
        room = timeline.shown_at(last, -steps[-1] / self.fps) - first
        start = first + self._skipped(room, timeline, rng)
        yield PickFrames([timeline.shown_at(start, step / self.fps) for step in steps])

    @abstractmethod
    def _skipped(self, room: int, timeline: Timeline, rng: Rng) -> int:
        """Returns how many frames lie before the clip, from 0 to `room`."""


class RandomClip(_ClipChoice):
    """Takes one clip, which starts at any frame that leaves room for it.

    A video that is shorter than the clip starts at its first frame, and its last fills the rest.
    The batch's `frames` holds the numbers of the frames in their file.

    Args:
        frames: The clip's length.
        stride: The step from one frame to the next.
        fps: In place of `stride`, takes the frames that are shown at this rate.

    >>> sample = {"video": np.zeros((4, 32, 48, 3), np.uint8), "index": 0}
    >>> row = ingest.Recipe([T.RandomClip(3, stride=2)])(sample)
    >>> print(row["video"].shape, row["frames"])
    (3, 3, 32, 48) [0 2 3]
    """

    is_random = True

    def _skipped(self, room: int, timeline: Timeline, rng: Rng) -> int:
        return rng.integer(0, room)


class UniformClips(_ClipChoice):
    """Takes the middle clip, or several that are evenly spread from the start to the end.

    Each clip is a row of its own. Those of one video share their `index`, and `clip` numbers them.
    Short videos are treated as by `RandomClip`.

    Args:
        frames: Each clip's length.
        stride: The step from one frame to the next.
        clips: How many clips each video gives.
        fps: In place of `stride`, takes the frames that are shown at this rate.

    >>> sample = {"video": np.zeros((11, 32, 48, 3), np.uint8), "index": 0}
    >>> print(ingest.Recipe([T.UniformClips(3, stride=2)])(sample)["frames"])
    [3 5 7]
    """

    def __init__(
        self, frames: int, stride: int = 1, clips: int = 1, *, fps: float | None = None
    ) -> None:
        super().__init__(frames, stride, fps=fps)
        self.clips = _count("clips", clips, _MOST_CLIPS)

    def configure(self, settings: Settings) -> Settings:
        return replace(settings, clips=self.clips)

    def _skipped(self, room: int, timeline: Timeline, rng: Rng) -> int:
        return room // 2 if self.clips == 1 else room * timeline.clip // (self.clips - 1)


def _count(name: str, value: int, most: int) -> int:
    if arguments.integer(name, value, least=1) > most:
        raise ConfigError(f"{name} must be at most {most:,}, not {value:,}")
    return int(value)
