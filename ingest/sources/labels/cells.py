"""What the cells of a label column mean, where a file has only text."""

import json
import logging
import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ingest.errors import SourceError
from ingest.sources.labels.classes import NameRow, distinct
from ingest.sources.request import Request
from ingest.sources.split_names import summarise
from ingest.storage.documents import shallow

# Only the plain way of writing a number is one: "007" and "1e3" are names.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"[-+]?([0-9]*\.[0-9]+([eE][-+]?[0-9]+)?|[0-9]+[eE][-+][0-9]+)")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}[,.][0-9]{3}")
_GROUPED = re.compile(
    r"-?[1-9][0-9]{0,2}(?=(['.,]))(('[0-9]{3})+([.,][0-9]+)?"
    r"|(,[0-9]{3})+\.[0-9]+|(\.[0-9]{3})+,[0-9]+)"
)
_NO_VALUE = re.compile(r"n/?a|nan|null|[-+]?inf(inity)?|#.*|[-?]", re.IGNORECASE)
_LIST_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,\[\]]+|[\[\]]""")
_log = logging.getLogger("ingest")


def are_numbers(texts: Collection[str | None]) -> bool:
    return all(_INTEGER.fullmatch(text) or _DECIMAL.fullmatch(text) for text in texts if text)


def report_numbers_as_names(where: str, name: str, found: Collection[str]) -> None:
    """Says so if a file that has types gives its numbers as text."""
    names = sorted(filter(None, found))
    if all(map(_INTEGER.fullmatch, names)) and names != [*map(str, range(len(names)))]:
        _log.warning(
            "%s: the numbers in %r are text, so they are class names, with ids in the order %s. "
            "If they are the ids, write them as numbers",
            where,
            name,
            summarise(names),
        )


def typed(
    name: str, texts: pa.Array, request: Request, name_row: NameRow, separator: str = ""
) -> pa.Array:
    """Converts a column that holds only integers, numbers or lists. Any other holds names."""
    names = pc.if_else(pc.equal(texts, ""), None, texts).cast(pa.large_string())
    classes = request.classes
    if not (classes or request.tags or separator == ";") and (usual := _plain_numbers(names)):
        return usual
    cells, rows = distinct(names)
    found = {*filter(None, cells)}
    if not found or (classes is not None and found <= set(classes)):
        return names
    if (lists := _lists(cells)) is not None:
        return lists.take(rows)
    if request.tags:
        return names
    try:
        values = _numbers(name, found, separator, has_classes=bool(classes))
    except _OddCells as odd:
        row = int(np.array([text in odd.cells for text in cells])[rows].argmax())
        raise SourceError(
            f"{name_row(row)}: {name!r} is {cells[rows[row]]!r} here, {odd.problem}. "
            "Mend it, or if these are names, list them in classes="
        ) from None
    return pa.array([values.get(text) for text in cells]).take(rows) if values else names


@dataclass
class _OddCells(Exception):
    """Some cells keep a column of numbers from being read."""

    cells: set[str]
    problem: str


def _lists(cells: list[str | None]) -> pa.Array | None:
    """Parses cells that are lists, or else returns None. A number among lists is a list of one."""
    found = {*filter(None, cells)}
    bare = {text for text in found if text[0] + text[-1] != "[]"}
    if bare != found and are_numbers(bare):
        with suppress(ValueError, TypeError, OverflowError):
            return pa.array([t and _list_in(f"[{t}]" if t in bare else t) for t in cells])
    return None


def _numbers(name: str, found: set[str], separator: str, has_classes: bool) -> dict[str, float]:
    """Returns the number that each text stands for, or nothing if the texts are names."""
    plain = {text: _ungrouped(text) for text in found}
    others = {text for text in found if not _INTEGER.fullmatch(plain[text])}
    commas = {text for text in others if separator and _DECIMAL_COMMA.fullmatch(plain[text])}
    decimals = commas | {text for text in others if _DECIMAL.fullmatch(plain[text])}
    # Where semicolons part the cells, a point is as likely to group thousands.
    _check_marks(decimals, commas, may_group=separator == ";" and others != found)
    if words := others - decimals:
        numbers = decimals or found - others
        are_gaps = numbers and all(map(_NO_VALUE.fullmatch, words))
        if decimals or are_gaps or len(numbers) > 2 * len(words):
            raise _OddCells(words, f"but a number like {min(numbers)} elsewhere")
        return {}
    if not decimals:
        return {text: int(plain[text]) for text in found}
    values = {text: float(plain[text].replace(",", ".")) for text in found}
    if all(value.is_integer() for value in values.values()):
        if has_classes:
            return {text: int(value) for text, value in values.items()}
        _log.warning(
            "%r holds whole numbers written like %s, so the labels are float32. "
            "If they are class ids, pass classes=",
            name,
            min(decimals),
        )
    return values


def _check_marks(decimals: set[str], commas: set[str], may_group: bool) -> None:
    """Refuses numbers such as 1,234, whose mark could be for thousands or for decimals."""
    if commas:
        marked = {*filter(_THOUSANDS.fullmatch, decimals - commas)} or commas
    else:
        marked = decimals if may_group else set()
    if marked and all(map(_THOUSANDS.fullmatch, marked)):
        raise _OddCells(marked, "whose mark could be for thousands or decimals")


def _plain_numbers(texts: pa.Array) -> pa.Array | None:
    """Converts plain numbers without making a Python object for each."""

    def all_are(pattern: str) -> bool:
        return bool(pc.all(pc.match_substring_regex(texts, f"^({pattern})$")).as_py())

    if not all_are(rf"{_INTEGER.pattern}|-?[0-9]+\.[0-9]+(e[-+]?[0-9]+)?"):
        return None
    if all_are(_INTEGER.pattern):
        return texts.cast(pa.int64())
    numbers = texts.cast(pa.float64())
    return None if pc.all(pc.equal(pc.floor(numbers), numbers)).as_py() else numbers


def _list_in(text: str) -> Any:
    """Parses a list as JSON or Python write it, or NumPy, which leaves out the commas.

    `ast` would read it too, but in Python 3.11 that fails when several threads call it at once.
    """
    open_lists: list[list[Any]] = [[]]
    for token in _LIST_TOKEN.findall(text):
        if token == "[":
            open_lists[-1].append(inner := list[Any]())
            open_lists.append(inner)
        elif token != "]":
            open_lists[-1].append(_value_of(token))
        elif len(open_lists) > 1:
            open_lists.pop()
    ((found,),) = open_lists
    return shallow(found)


def _value_of(token: str) -> str | float:
    if token[0] == token[-1] == '"':
        with suppress(ValueError):
            return str(json.loads(token))
    if token[0] == token[-1] in "'\"":
        return token[1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")
    if token.lower() in ("true", "false"):
        return token.lower() == "true"
    if not re.fullmatch(r"[-+.\deE]+", token):
        raise ValueError(f"{token!r} is neither a number nor quoted")
    return int(token) if _INTEGER.fullmatch(token) else float(token)


def _ungrouped(text: str) -> str:
    """Rewrites a number with ASCII digits, and without marks that can only group thousands."""
    if not text.isascii():
        wide = re.sub("[\uff0c-\uff19]", lambda m: unicodedata.normalize("NFKC", m[0]), text)
        text = re.sub("[\xa0\u202f\u2019]", "'", wide).replace("\u2212", "-")
    grouped = _GROUPED.fullmatch(text)
    return text.replace(grouped[1], "") if grouped else text
