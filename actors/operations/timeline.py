"""The times of a video's frames, from which a clip is drawn."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

MICROSECONDS = 1_000_000
_ROUNDING = 1001
"""A frame that is due within this many microseconds counts as shown: Matroska rounds times."""


class Timeline(NamedTuple):
    """The frames of a file that belong to a sample."""

    frames: range
    times: Sequence[int] | None = None
    """When each frame of the file is shown, in microseconds. A bare array has no times."""
    clip: int = 0
    """Which of the video's clips this row is, in evaluation."""

    def between(self, start: float, end: float) -> "Timeline":
        """Keeps the frames from `start` seconds on, and before `end`."""
        assert self.times is not None
        first, stop = (bisect_left(self.times, s * MICROSECONDS - _ROUNDING) for s in (start, end))
        return self._replace(frames=range(first, stop))

    def shown_at(self, frame: int, seconds: float) -> int:
        """Returns the frame that is shown `seconds` after this one, within the sample's frames."""
        assert self.times is not None
        time = self.times[frame] + seconds * MICROSECONDS + _ROUNDING
        found = bisect_right(self.times, time, self.frames.start, self.frames.stop) - 1
        return max(found, self.frames.start)
