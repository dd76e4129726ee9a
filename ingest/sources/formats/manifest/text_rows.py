"""The rows of a CSV or a plain list, as people and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from typing import IO

from ingest.errors import SourceError
from ingest.sources.discovery.walk import is_image_or_video_name
from ingest.sources.formats.manifest.file_paths import ENDINGS
from ingest.sources.formats.manifest.sheets import (
    ID_NAMES,
    MOST_CHARACTERS,
    MOST_COLUMNS,
    TOO_LONG,
    TOO_WIDE,
    VIDEO_IDS,
    Sheet,
    SheetWriter,
)
from ingest.sources.labels import columns

_SEPARATORS = ",;\t|"
_LOOKED_AT = 50
_CELLS_AT_ONCE = 1 << 15
_SPACED = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, ENDINGS))})) +(\S.*)", re.I)

NumberedRows = Iterator[tuple[int, list[str]]]
"""The rows that are not blank, each with the number of its last line."""


def read_cells(
    text: IO[str], new: Callable[[], SheetWriter], image: str | None, is_file: Callable[[str], bool]
) -> Sheet:
    """Reads a table of text. `image` is the column of paths, if the user has named one."""
    head, where = text.read(1 << 16), new().where
    separator = _separator(head)

    def read(rows_in: Callable[[Iterator[str], str], NumberedRows]) -> Sheet:
        text.seek(0)
        rows = rows_in(_lines(where, text), separator)
        first = [*islice(rows, _LOOKED_AT)]
        start, header = _header(where, [row for _, row in first], image, is_file)
        sheet = _sheet(new(), header, chain(first[start:], rows))
        return sheet._replace(separator=separator, title_lines=max(0, start - 1))

    try:
        return read(_spaced_rows if separator == " " else _csv_rows)
    except csv.Error as error:
        if separator == "\t":  # between tabs, many writers mean a quote as it stands
            with suppress(csv.Error):
                return read(_unquoted_rows)
        raise SourceError(f"{where}, {error}") from None


def _sheet(writer: SheetWriter, header: list[str], rows: NumberedRows) -> Sheet:
    if twice := [name for name, count in Counter(filter(None, header)).items() if count > 1]:
        raise SourceError(f"{writer.where} has two columns called {twice[0]!r}")
    # Files that were joined repeat their header.
    rows = islice((entry for entry in rows if entry[1] != header), writer.most_rows)
    head, width = [*islice(rows, _LOOKED_AT)], len(header)
    kept = [
        at
        for at, name in enumerate(header)
        if name and writer.keeps(name, (row[at] for _, row in head if at < len(row)))
    ]
    # Two spare indices make itemgetter return a tuple, however few columns are kept.
    pick = itemgetter(*kept, 0, 0)
    rows = chain(head, rows)
    step = len(kept) + 2
    while True:
        lines: list[int] = []
        cells: list[str] = []
        for line, row in islice(rows, _CELLS_AT_ONCE // step + 1):
            lines.append(line)
            if len(row) == width:
                cells += pick(row)
            elif any(map(str.strip, row[width:])):
                raise SourceError(
                    f"{writer.where}, line {line}: {len(row)} cells, but {width} columns. "
                    "A cell that holds the separator needs quotes"
                )
            else:
                cells += [row[at] if at < len(row) else "" for at in (*kept, 0, 0)]
        if not lines:
            return writer.finish()
        writer.add(lines, {header[at]: cells[n::step] for n, at in enumerate(kept)})


def _lines(where: str, text: IO[str]) -> Iterator[str]:
    """Yields the lines, without the mark with which DOS ends a file."""
    number = 0
    while line := text.readline(MOST_CHARACTERS):
        number += 1
        if line[-1] != "\n":
            if len(line) == MOST_CHARACTERS:
                raise SourceError(f"{where}, line {number}: {TOO_LONG}")
            line = line.rstrip("\x1a")
        yield line


def _has_path(row: Iterable[str]) -> bool:
    return any(is_image_or_video_name(cell.strip()) for cell in row)


def _separator(head: str) -> str:
    """Returns the separator that gives most rows an image's path as a cell, and one width."""

    def merit(separator: str) -> tuple[int, int]:
        rows = [*islice(csv.reader(io.StringIO(head, newline=""), delimiter=separator), _LOOKED_AT)]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return sum(len(row) > 1 and _has_path(row) for row in rows), max(widths.values(), default=0)

    best = max(_SEPARATORS, key=merit)
    lines = [line for line in head.splitlines()[:_LOOKED_AT] if line.strip()]
    spaced = sum(bool(_SPACED.match(line.strip())) for line in lines)
    return " " if not merit(best)[0] and 2 * spaced >= len(lines) > 0 else best


def _spaced_rows(lines: Iterator[str], separator: str) -> NumberedRows:
    """Splits lines as Caffe writes them. A path may hold spaces, and so may a class name."""
    for number, line in enumerate(map(str.strip, lines), 1):
        if match := _SPACED.match(line):
            rest = match[2].split()
            are_numbers = len(rest) > 1 and all(re.fullmatch(r"[-+.\deE]+", cell) for cell in rest)
            yield number, [match[1], f"[{','.join(rest)}]" if are_numbers else match[2]]
        elif line:
            yield number, [line] if is_image_or_video_name(line) else line.rsplit(None, 1)


def _csv_rows(lines: Iterator[str], separator: str) -> NumberedRows:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    before = 0
    try:
        for row in reader:
            line = reader.line_num
            if line > before + 1 and _swallows_rows(row, separator):
                raise csv.Error(f"the quote that opens in line {before + 1} takes in other rows")
            if len(row) > MOST_COLUMNS:
                raise csv.Error(TOO_WIDE)
            if any(map(str.strip, row)):
                yield line, row
            before = line
    except csv.Error as error:
        raise csv.Error(f"line {reader.line_num}: {error}") from None


def _unquoted_rows(lines: Iterator[str], separator: str) -> NumberedRows:
    width = None
    for number, line in enumerate(lines, 1):
        if line.strip():
            row = line.rstrip("\r\n").split(separator)
            if len(row) != (width := width or min(len(row), MOST_COLUMNS)):
                raise csv.Error
            yield number, row


def _swallows_rows(row: list[str], separator: str) -> bool:
    inner = (line.split(separator) for cell in row for line in cell.splitlines()[1:])
    return any(len(cells) > 1 and (separator == "\t" or _has_path(cells)) for cells in inner)


def _header(
    where: str, head: list[list[str]], image: str | None, is_file: Callable[[str], bool]
) -> tuple[int, list[str]]:
    """Returns where the samples start, and the columns' names.

    What comes before those is a title.
    """
    first = next((n for n, row in enumerate(head) if _has_path(row)), None)
    if first:  # the rows before it may name files that have no ending
        at = next(at for at, cell in enumerate(head[first]) if _has_path([cell]))
        while first and any(is_file(cell.strip()) for cell in head[first - 1][at : at + 1]):
            first -= 1
    others = *ID_NAMES, *VIDEO_IDS, *columns.LABEL_NAMES
    # Without paths to show where the rows start, a class called "x" must not make a header.
    usual = columns.IMAGE_NAMES + others if first is None else columns.IMAGE_NAMES
    for names in ([image] if image else usual, others):
        if headers := [n for n, row in enumerate(head[:first]) if columns.match(names, row)]:
            # A title may hold such a word too, but has fewer cells.
            start = max(headers, key=lambda n: sum(map(bool, head[n])))
            return start + 1, [name.strip() for name in head[start]]
    if first:
        return first, [name.strip() for name in head[first - 1]]
    if first is None:
        raise SourceError(f"{where} has no column of image paths; name it with image=")
    if len(head[0]) > 2:
        return 0, [str(number) for number in range(len(head[0]))]
    is_last = len(head[0]) == 2 and not _has_path(row[0] for row in head)
    return 0, ["label", "path"] if is_last else ["path", "label"][: len(head[0])]
