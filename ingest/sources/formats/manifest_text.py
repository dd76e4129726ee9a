"""The rows of a CSV or JSONL file, as people and spreadsheets save them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from ingest.errors import SourceError
from ingest.sources import columns
from ingest.sources.walking import is_image_name

_SEPARATORS = ",;\t|"
_LOOKED_AT = 50
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2},[0-9]{3}")


class Sheet(NamedTuple):
    columns: dict[str, list[Any]]
    lines: list[int]
    is_text: bool
    """Whether every value is a string because the file has no types."""


def read_sheet(where: str, text: str, image: str | None) -> Sheet:
    """`image` is the name of the column of paths, if the user gave one."""
    return _json_lines(where, text) if text.lstrip()[:1] == "{" else _csv(where, text, image)


def with_decimal_points(where: str, name: str, texts: list[str]) -> list[str]:
    """A column of numbers as a spreadsheet writes them in much of the world."""
    if not (commas := {text for text in texts if _DECIMAL_COMMA.fullmatch(text)}):
        return texts
    if all(_THOUSANDS.fullmatch(text) for text in commas):
        raise SourceError(
            f"{where}: in {name!r}, the comma of {min(commas)} could mark thousands or decimals. "
            "Write the numbers with a point, or if they are names, list them in classes="
        )
    return [text.replace(",", ".") if text in commas else text for text in texts]


def _json_lines(where: str, text: str) -> Sheet:
    rows, lines = [], []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise SourceError(f"{where}, line {number}: not one JSON object: {error}") from None
        if not isinstance(row, dict):
            raise SourceError(f"{where}, line {number}: not one JSON object")
        rows.append(row)
        lines.append(number)
    names = dict.fromkeys(name for row in rows for name in row)
    return Sheet({name: [row.get(name) for row in rows] for name in names}, lines, False)


def _rows(where: str, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with its last line."""
    stream = io.StringIO(text, newline="")
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        yield from ((reader.line_num, row) for row in reader if any(map(str.strip, row)))
    except csv.Error as error:
        raise SourceError(f"{where}, line {reader.line_num}: {error}") from None


def _separator(text: str) -> str:
    """The one that gives the most rows an image's path as a cell, and then one width."""

    def merit(separator: str) -> tuple[int, int]:
        head = io.StringIO(text[: 1 << 16], newline="")
        rows = [*islice(csv.reader(head, delimiter=separator), _LOOKED_AT)]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        paths = sum(len(row) > 1 and any(is_image_name(c.strip()) for c in row) for row in rows)
        return paths, max(widths.values(), default=0)

    return max(_SEPARATORS, key=merit)


def _csv(where: str, text: str, image: str | None) -> Sheet:
    rows = list(_rows(where, text, _separator(text)))
    head = [row for _, row in rows[:_LOOKED_AT]]
    first = next(
        (n for n, row in enumerate(head) if any(is_image_name(c.strip()) for c in row)), None
    )
    names = [image] if image else columns.IMAGE_NAMES
    headers = [n for n, row in enumerate(head[:first]) if columns.match(names, row)]
    if headers or first:  # what comes before the header is a title
        start = headers[-1] + 1 if headers else first or 0
        header = [name.strip() for name in head[start - 1]]
    elif first == 0:
        start, header = 0, _invented_header(head[0])
    else:
        raise SourceError(f"{where} has no column of image paths; name it with image=")
    if twice := [name for name, count in Counter(filter(None, header)).items() if count > 1]:
        raise SourceError(f"{where} has two columns called {twice[0]!r}")
    rows = rows[start:]
    for line, row in rows:
        if any(map(str.strip, row[len(header) :])):
            raise SourceError(
                f"{where}, line {line}: {len(row)} cells, but {len(header)} columns. "
                "A cell that holds the separator needs quotes"
            )
        row += [""] * (len(header) - len(row))
    found = {name: [row[at] for _, row in rows] for at, name in enumerate(header) if name}
    return Sheet(found, [line for line, _ in rows], True)


def _invented_header(row: list[str]) -> list[str]:
    """Numbers from 0, except that two columns are a path and its label."""
    if len(row) > 2:
        return [str(number) for number in range(len(row))]
    return ["path", "label"][: len(row)] if is_image_name(row[0].strip()) else ["label", "path"]
