"""The rows of a CSV, JSON or plain list, as people and spreadsheets save them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple

from ingest.errors import SourceError
from ingest.sources import columns
from ingest.sources.walking import IMAGE_EXTENSIONS, is_image_name

ID_NAMES = ("image_id", "imageid", "image_name", "img_id", "img_name", "id_code", "fname", "id")
"""Of columns that name images without their folder or ending."""

_SEPARATORS = ",;\t|"
_LOOKED_AT = 50
_FENCE = re.compile(r"\A\s*```\w*[ \t]*(?=[\r\n])|(?<=[\r\n])```\s*\Z|\x1a\s*\Z")
_SPACED = re.compile(rf"\s*(.+?(?:{'|'.join(map(re.escape, IMAGE_EXTENSIONS))})) +(\S.*)", re.I)

Rows = list[tuple[int, list[str]]]
"""Those that are not blank, each with its last line."""


class Sheet(NamedTuple):
    columns: dict[str, list[Any]]
    lines: list[int]
    separator: str = ""
    """Empty if the file has types, so that not every value is a string."""
    title_lines: int = 0


def read_sheet(where: str, text: str, image: str | None, is_file: Callable[[str], bool]) -> Sheet:
    """`image` is the name of the column of paths, if the user gave one."""
    if "```" in text[:64] or "\x1a" in text[-8:]:
        text = _FENCE.sub("", text)
    if re.match(r"\s*(\[\s*)?\{", text):
        return _json(where, text)
    separator = _separator(text)
    rows = _spaced_rows(text) if separator == " " else _csv_rows(where, text, separator)
    start, header = _header(where, [row for _, row in rows[:_LOOKED_AT]], image, is_file)
    if twice := [name for name, count in Counter(filter(None, header)).items() if count > 1]:
        raise SourceError(f"{where} has two columns called {twice[0]!r}")
    # Files that were joined repeat their header.
    rows = [entry for entry in rows[start:] if entry[1] != header]
    for line, row in rows:
        if any(map(str.strip, row[len(header) :])):
            raise SourceError(
                f"{where}, line {line}: {len(row)} cells, but {len(header)} columns. "
                "A cell that holds the separator needs quotes"
            )
        row += [""] * (len(header) - len(row))
    found = {name: [row[at] for _, row in rows] for at, name in enumerate(header) if name}
    return Sheet(found, [line for line, _ in rows], separator, max(0, start - 1))


def _json(where: str, text: str) -> Sheet:
    """Objects one after another, on a line each or on several, or in one list."""
    decoder, gaps, rows, lines = json.JSONDecoder(), re.compile(r"[\s,]*"), [], []
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.lstrip()[0] == "[" and text.rstrip()[-1] == "]":
        text = text.rstrip()[:-1].replace("[", " ", 1)
    line, before, at = 1, 0, 0
    while (gap := gaps.match(text, at)) and (start := gap.end()) < len(text):
        line, before = line + text.count("\n", before, start), start
        try:
            row, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise SourceError(f"{where}, line {line}: not one JSON object: {error}") from None
        if not isinstance(row, dict):
            raise SourceError(f"{where}, line {line}: not one JSON object")
        rows.append(row)
        lines.append(line)
    names = dict.fromkeys(name for row in rows for name in row)
    return Sheet({name: [row.get(name) for row in rows] for name in names}, lines)


def _has_path(row: Iterable[str]) -> bool:
    return any(is_image_name(cell.strip()) for cell in row)


def _separator(text: str) -> str:
    """The one that gives the most rows an image's path as a cell, and then one width."""
    head = text[: 1 << 16]

    def merit(separator: str) -> tuple[int, int]:
        rows = [*islice(csv.reader(io.StringIO(head, newline=""), delimiter=separator), _LOOKED_AT)]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return sum(len(row) > 1 and _has_path(row) for row in rows), max(widths.values(), default=0)

    best = max(_SEPARATORS, key=merit)
    lines = [line for line in head.splitlines()[:_LOOKED_AT] if line.strip()]
    spaced = sum(bool(_SPACED.match(line)) for line in lines)
    return " " if not merit(best)[0] and 2 * spaced >= len(lines) > 0 else best


def _spaced_rows(text: str) -> Rows:
    """As Caffe lists them. A path may hold spaces, and so may a class name."""
    rows = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if match := _SPACED.match(line):
            rest = match[2].split()
            are_numbers = all(re.fullmatch(r"[-+.\deE]+", cell) for cell in rest)
            label = f"[{','.join(rest)}]" if are_numbers and len(rest) > 1 else match[2].strip()
            rows.append((number, [match[1], label]))
        elif line.strip():
            rows.append((number, line.strip().rsplit(None, 1)))
    return rows


def _csv_rows(where: str, text: str, separator: str) -> Rows:
    stream, rows, before = io.StringIO(text, newline=""), [], 0
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if reader.line_num > before + 1 and _swallows_rows(row, separator):
                raise csv.Error(f"the quote that opens in line {before + 1} takes in other rows")
            if any(map(str.strip, row)):
                rows.append((reader.line_num, row))
            before = reader.line_num
    except csv.Error as error:
        # Between tabs, many writers mean a quote as it stands.
        lines = enumerate(io.StringIO(text, newline=None), 1)
        rows = [(n, line.rstrip("\n").split("\t")) for n, line in lines if line.strip()]
        if separator != "\t" or len({len(row) for _, row in rows}) > 1:
            raise SourceError(f"{where}, line {reader.line_num}: {error}") from None
    return rows


def _swallows_rows(row: list[str], separator: str) -> bool:
    inner = (line.split(separator) for cell in row for line in cell.splitlines()[1:])
    return any(len(cells) > 1 and (separator == "\t" or _has_path(cells)) for cells in inner)


def _header(
    where: str, head: list[list[str]], image: str | None, is_file: Callable[[str], bool]
) -> tuple[int, list[str]]:
    """Where the samples start, and the columns' names. What comes before those is a title."""
    first = next((n for n, row in enumerate(head) if _has_path(row)), None)
    if first:  # the rows before it may name files that have no ending
        at = next(at for at, cell in enumerate(head[first]) if _has_path([cell]))
        while first and any(is_file(cell.strip()) for cell in head[first - 1][at : at + 1]):
            first -= 1
    for names in ([image] if image else columns.IMAGE_NAMES, (*ID_NAMES, *columns.LABEL_NAMES)):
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
