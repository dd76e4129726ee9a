"""A manifest of JSON objects: one after another, on a line each or on several, or in one list."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from ingest.errors import SourceError
from ingest.sources.formats.manifest.sheets import MOST_CHARACTERS, TOO_LONG, Sheet, SheetWriter
from ingest.storage.documents import TOO_DEEP, shallow

START = re.compile(r"\s*(\[\s*)?(?=\{)")
_GAP = re.compile(r"[\s,\x1a]*")
_STEP = 1 << 19

NumberedObjects = list[tuple[int, dict[str, Any]]]


def read_objects(text: io.TextIOWrapper, writer: SheetWriter) -> Sheet:
    text.reconfigure(newline=None)
    is_kept: dict[str, bool] = {}
    left = writer.most_rows
    for found in _objects(writer.where, text):
        lines, rows = zip(*found[:left], strict=True)
        for name in dict.fromkeys(name for row in rows for name in row if name not in is_kept):
            is_kept[name] = writer.keeps(name, (row.get(name) for row in rows))
        cells = {name: [row.get(name) for row in rows] for name in is_kept if is_kept[name]}
        writer.add(lines, cells)
        if left is not None and not (left := left - len(rows)):
            break
    return writer.finish()


def _objects(where: str, stream: io.TextIOWrapper) -> Iterator[NumberedObjects]:
    """Yields the objects of each piece of the file, each with its first line."""
    decode, text = json.JSONDecoder().raw_decode, stream.read(_STEP)
    first = START.match(text)
    assert first is not None
    line = 1
    counted = 0
    at = first.end()
    is_open = bool(first[1])
    while True:
        found: NumberedObjects = []
        problem = ""
        while (gap := _GAP.match(text, at)) and (at := gap.end()) < len(text):
            line, counted = line + text.count("\n", counted, at), at
            if is_open and text[at] == "]":
                at, is_open = at + 1, False
                continue
            try:
                row, end = decode(text, at)
                if type(row) is not dict:
                    raise ValueError(f"it is a {type(row).__name__}")
                found.append((line, shallow(row) if end - at > 128 else row))
            except json.JSONDecodeError as error:  # perhaps only because the piece ends
                problem = error.msg
                break
            except (ValueError, RecursionError) as error:
                cause = TOO_DEEP if isinstance(error, RecursionError) else error
                raise SourceError(f"{where}, line {line}: not one JSON object: {cause}") from None
            at = end
        if found:
            yield found
        line = line + text.count("\n", counted, at)
        counted = 0
        text = text[at:]
        at = 0
        if len(text) >= MOST_CHARACTERS:
            raise SourceError(f"{where}, line {line}: {problem}, or {TOO_LONG}")
        if more := stream.read(max(_STEP, len(text))):
            text += more
        elif problem or is_open:
            cause = problem or "the list has no end"
            raise SourceError(f"{where}, line {line}: not one JSON object: {cause}")
        else:
            return
