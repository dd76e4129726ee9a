"""A manifest's columns in little memory: only those that may matter, and text as Arrow arrays."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ingest.errors import SourceError
from ingest.sources.discovery.split_columns import SPLIT_NAMES
from ingest.sources.discovery.walk import is_image_name, is_video_name
from ingest.sources.labels import columns
from ingest.sources.request import Request
from ingest.sources.split_names import is_split_name

ID_NAMES = ("image_id", "imageid", "image_name", "img_id", "img_name", "id_code", "fname", "id")
"""Columns of these names give images without their folder or ending."""

YOUTUBE_ID = "youtube_id"
VIDEO_IDS = YOUTUBE_ID, "video_id", "videoid"
START_NAMES = "time_start", "start_time", "start_sec", "start_seconds", "start"
END_NAMES = "time_end", "end_time", "end_sec", "end_seconds", "end"

MOST_COLUMNS = 1 << 15
MOST_CHARACTERS = 1 << 24
TOO_WIDE = f"there are more than the limit of {MOST_COLUMNS:,} columns"
TOO_LONG = f"the row is longer than the limit of {MOST_CHARACTERS:,} characters"
FLAGS = {"0": 0, "0.0": 0, "0,0": 0, "false": 0, "1": 1, "1.0": 1, "1,0": 1, "true": 1}
_USUAL = {*columns.IMAGE_NAMES, *ID_NAMES, *columns.LABEL_NAMES, *SPLIT_NAMES}
_USUAL |= {*columns.CAPTION_NAMES, *columns.VIDEO_NAMES, *VIDEO_IDS, *START_NAMES, *END_NAMES}
_MOST_SPARE = 32
_LOOKED_AT = 20

Column: TypeAlias = pa.Array | list[Any]
"""A column's cells: an Arrow array of text, or a list if it holds more than text."""


class Sheet(NamedTuple):
    where: str
    names: Sequence[str]
    """The names of all columns, kept or not."""
    columns: dict[str, Column]
    paths: list[str]
    """The columns whose first cells name an image."""
    lines: np.ndarray
    separator: str = ""
    """The separator of the cells. It is empty if the file has types, as JSON has."""
    title_lines: int = 0
    flags: Sequence[str] = ()
    """The columns whose first cells are all 0 or 1."""
    videos: Sequence[str] = ()
    """The columns whose first cells name a video."""

    def texts(self, name: str) -> pa.Array:
        """Returns a column's cells without spaces around them, and empty where a row has none."""
        if not isinstance(column := self.columns[name], list):
            column = column.fill_null("") if column.null_count else column
            may_have_spaces = any(
                pc.match_substring_regex(column, edge).true_count for edge in ("^[^!-~]", "[^!-~]$")
            )
            return pc.utf8_trim_whitespace(column) if may_have_spaces else column
        try:
            return pa.array(map(text_of, column), pa.large_string())
        except UnicodeError as error:
            raise SourceError(f"{self.where}: {name!r} holds no text: {error}") from None

    def name_row(self, row: int) -> str:
        return f"{self.where}, line {self.lines[row]}"

    def only(self, rows: np.ndarray) -> "Sheet":
        found = {
            name: [column[row] for row in rows] if isinstance(column, list) else column.take(rows)
            for name, column in self.columns.items()
        }
        return self._replace(columns=found, lines=self.lines[rows])


def text_of(cell: object) -> str:
    return "" if cell is None else str(cell).strip()


class SheetWriter:
    def __init__(self, request: Request, where: str, most_rows: int | None) -> None:
        self.where, self.most_rows = where, most_rows
        asked = request.image, request.caption, *(request.label or ()), *request.columns
        self._asked = {columns.plain(name) for name in asked if isinstance(name, str)}
        self._names: list[str] = []
        self._paths: list[str] = []
        self._flags: list[str] = []
        self._videos: list[str] = []
        self._parts: dict[str, list[Column]] = {}
        self._lines = array("I")

    def keeps(self, name: str, cells: Iterable[Any]) -> bool:
        """Whether to keep a column. It is asked once for each, with its first cells."""
        self._names.append(name)
        if len(self._names) > MOST_COLUMNS:
            raise SourceError(f"{self.where}: {TOO_WIDE}")
        cells = [*islice(cells, _LOOKED_AT)]
        if all(str(cell).strip().lower() in FLAGS for cell in cells):
            self._flags.append(name)
        texts = [cell.strip() for cell in cells if isinstance(cell, str)]
        has_paths = any(map(is_image_name, texts))
        plain = columns.plain(name)
        has_splits, has_videos = any(map(is_split_name, texts)), any(map(is_video_name, texts))
        if not (has_paths or has_videos or has_splits or plain in _USUAL or plain in self._asked):
            return False
        if len(self._parts) >= len(self._asked) + _MOST_SPARE:
            if plain not in _USUAL and plain not in self._asked:
                return False
            if len(self._parts) >= 2 * (len(self._asked) + len(_USUAL)):
                raise SourceError(f"{self.where} has too many columns called like {name!r}")
        self._parts[name] = [pa.nulls(len(self._lines), pa.large_string())]
        if has_paths:
            self._paths.append(name)
        if has_videos:
            self._videos.append(name)
        return True

    def add(self, lines: Iterable[int], cells: Mapping[str, list[Any]]) -> None:
        self._lines.extend(lines)
        for name, values in cells.items():
            self._parts[name].append(_packed(values))

    def finish(self) -> Sheet:
        found = {}
        for name in [*self._parts]:
            found[name] = _joined(self._parts.pop(name))
            pa.default_memory_pool().release_unused()
        sheet = Sheet(self.where, self._names, found, self._paths, np.asarray(self._lines))
        return sheet._replace(flags=self._flags, videos=self._videos)


def _packed(values: list[Any]) -> Column:
    with suppress(pa.ArrowException, UnicodeError):
        return pa.array(values, pa.large_string())
    return values


def _joined(parts: list[Column]) -> Column:
    if not any(isinstance(part, list) for part in parts):
        return pa.concat_arrays(parts)
    return [v for part in parts for v in (part if isinstance(part, list) else part.to_pylist())]
