"""Manifests of parts of videos, such as Kinetics', whose files are whole or trimmed already."""

import math
import posixpath
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from actors.codecs.video import VideoIndex
from actors.codecs.video.index import FrameTimes
from actors.operations.timeline import MICROSECONDS
from ingest import arguments
from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.walk import PATH, Paths, Walker, is_video_name, path_column
from ingest.sources.formats.manifest.file_paths import TABLE_FOLDERS
from ingest.sources.formats.manifest.sheets import END_NAMES, START_NAMES, YOUTUBE_ID, Sheet
from ingest.sources.labels import columns
from ingest.sources.labels.classes import NameRow
from ingest.sources.readers.files import join
from ingest.sources.split_names import split_meant, summarise
from ingest.sources.video import indexes
from ingest.sources.wrappers.selection import Selection

_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d*)?(?:[eE][-+]?\d\d?)?)")
_FRAME_NAMES = "start_frame", "frame_start", "end_frame", "frame_end", "stop_frame"
_WHOLE = 0.0, math.inf
_PROBED, _SLACK_SECONDS = 16, 1.0


def time_columns(names: Collection[str]) -> tuple[str, ...]:
    """Returns the columns of the start and the end, or else one that shows that some are meant."""
    start, end = (columns.match(own, names) for own in (START_NAMES, END_NAMES))
    if start and end:
        return start, end
    return (odd,) if (odd := start or end or columns.match(_FRAME_NAMES, names)) else ()


@dataclass(frozen=True)
class Segments:
    """Which part of which video each row of a manifest names."""

    root: Location
    sheet: Sheet
    video_column: str
    time_columns: tuple[str, ...]
    splits: Callable[[], Sequence[str]]
    """Gives each row's split, which chooses among files of one name."""

    @property
    def has_youtube_ids(self) -> bool:
        return len(self.time_columns) == 2 and columns.plain(self.video_column) == YOUTUBE_ID

    @property
    def paths(self) -> pa.Array:
        """The file that each row's YouTube id stands for."""
        return self._files[0]

    def without_missing(self, rows: np.ndarray) -> tuple[np.ndarray, dict[str, int]]:
        """Returns the rows whose YouTube id has a file, and a count of the others.

        Every copy of Kinetics lacks some.
        """
        (paths, are_there), where = self._files, self.sheet.where
        lost = Paths(paths.take(rows[~are_there[rows]]))
        names = [self.root.storage.uri(join(self.root.path, path)) for path in lost]
        reason = "rows whose video is missing"
        lack = f"no such file, though {where} lists it"
        return rows[are_there[rows]], self.root.request.leave_out(where, reason, names, lack)

    def within(self, videos: Catalog, rows: np.ndarray) -> np.ndarray | None:
        """Returns the seconds of these rows within their files, or None if each is a whole file."""
        trimmed = self.root.request.options.get("trimmed")
        if (trimmed is not None and arguments.flag("trimmed", trimmed)) or not self.time_columns:
            return None
        if len(self.time_columns) == 1:
            raise SourceError(
                f"{self.sheet.where} has {self.time_columns[0]!r}, but a part of a video needs "
                "time_start and time_end, in seconds. If each file is just its part already, "
                "pass trimmed=True"
            )
        times = self._times[rows]
        return _in_files(self.sheet.where, videos, times) if trimmed is None else times

    @cached_property
    def _times(self) -> np.ndarray:
        starts, ends = map(self.sheet.texts, self.time_columns)
        return _seconds(starts, ends, self.sheet.name_row)

    @cached_property
    def _files(self) -> tuple[pa.Array, np.ndarray]:
        ids = self.sheet.texts(self.video_column)
        return _files_of_ids(self.root, ids, self._times, self.splits(), self.sheet.name_row)


def _seconds(starts: pa.Array, ends: pa.Array, name_row: NameRow) -> np.ndarray:
    """Reads times such as 12.5 and 1:02:03.5. A row without both is its whole video."""

    def time(row: int, cell: str) -> float:
        if not (match := _TIME.fullmatch(cell)):
            raise SourceError(f"{name_row(row)}: {cell!r:.40} is no time in seconds")
        hours, minutes, rest = (float(part.replace(",", ".")) for part in match.groups("0"))
        return 3600 * hours + 60 * minutes + rest

    found = np.empty((len(starts), 2))
    for row, (start, end) in enumerate(zip(starts.to_pylist(), ends.to_pylist(), strict=True)):
        found[row] = (time(row, start), time(row, end)) if start or end else _WHOLE
        if found[row, 0] >= found[row, 1]:
            raise SourceError(f"{name_row(row)}: it starts at {start}, and ends at {end}")
    return found


def _suffix(start: float, end: float) -> str:
    """Returns what Kinetics' downloaders add to the name of a file that they have trimmed."""
    return f"_{int(start):06}_{int(end):06}" if end < math.inf else ""


def _stem(path: str) -> str:
    name = posixpath.basename(path)
    return name.rpartition(".")[0] if is_video_name(name) else name


def _files_of_ids(
    root: Location, ids: pa.Array, times: np.ndarray, splits: Sequence[str], name_row: NameRow
) -> tuple[pa.Array, np.ndarray]:
    """Finds YouTube's ids at any depth. It returns their paths, and which of them are there."""
    lead = "../" if root.name.lower() in TABLE_FOLDERS and not root.request.root else ""
    folder = root.above if lead else root
    by_stem = dict[str, list[str]]()
    for path in Paths(Walker(root.storage, "videos").images_below(folder.path, "")[PATH]):
        by_stem.setdefault(_stem(path), []).append(path)
    paths, are_there = [], np.zeros(len(ids), bool)
    for row, (name, part) in enumerate(zip(ids.to_pylist(), times.tolist(), strict=True)):
        fitting = by_stem.get(name + _suffix(*part)) or by_stem.get(name, [])
        if len(fitting) > 1:
            fitting = [
                p for p in fitting if splits[row] in map(split_meant, p.split("/"))
            ] or fitting
        if len(fitting) > 1:
            raise SourceError(
                f"{name_row(row)}: {name!r} could be {summarise(fitting, 3)}. Keep one of them, "
                "or name the videos' folder with root="
            )
        are_there[row] = bool(fitting)
        paths.append(lead + (fitting[0] if fitting else f"{name}{_suffix(*part)}.mp4"))
    if not are_there.any():
        raise SourceError(
            f"{name_row(0)}: {folder.where} has no video called {ids[0].as_py()!r}, with or "
            "without its times. Name the videos' folder with root="
        )
    return path_column(paths), are_there


def _in_files(where: str, videos: Catalog, times: np.ndarray) -> np.ndarray | None:
    """Returns the seconds of each sample within its file, or None if all files are trimmed."""
    stems = (_stem(videos.name(i)) for i in range(len(videos)))
    suffixes = (_suffix(*part) for part in times.tolist())
    is_cut = np.array([*map(str.endswith, stems, suffixes)], bool)
    if is_cut.all() or _are_trimmed(where, videos, times, np.flatnonzero(~is_cut)):
        return None
    return np.where(is_cut[:, None], _WHOLE, times)


def _are_trimmed(where: str, videos: Catalog, times: np.ndarray, rows: np.ndarray) -> bool:
    """Whether the files are trimmed already, to judge by the lengths of some of them."""
    rows = rows[:: len(rows) // _PROBED + 1]
    probed = Selection(videos, rows)
    spans = probed.media_spans(np.arange(len(probed)))
    assert spans
    table, places = indexes.of_spans(probed, spans)
    lengths = np.array([*map(_length, table["packets"].to_pylist())])[places]
    rows, lengths = rows[lengths >= 0], lengths[lengths >= 0]
    starts, ends = times[rows].T
    excess = lengths - (ends - starts)
    is_doubtful = (excess <= _SLACK_SECONDS) & (ends > lengths + _SLACK_SECONDS)
    if not is_doubtful.any():
        return False
    are_as_long = excess.max() <= _SLACK_SECONDS and np.median(excess) >= -_SLACK_SECONDS
    if are_as_long and (starts > lengths).any():  # so they cannot be whole
        return True
    at = is_doubtful.argmax()
    raise SourceError(
        f"{where} can be read in two ways: it takes {starts[at]:g} to {ends[at]:g} s of "
        f"{videos.name(rows[at])}, which lasts {lengths[at]:.1f} s. If each file is just its part "
        "already, pass trimmed=True; if the times are seconds within the files, trimmed=False"
    )


def _length(index: bytes) -> float:
    """Returns when a video's last frame is shown, or -1 if it is bad."""
    if not index:
        return -1
    times = FrameTimes(VideoIndex.parse(index).frames)
    return times[len(times) - 1] / MICROSECONDS
