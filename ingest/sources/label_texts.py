"""What the cells of a label column mean, where a file has only text."""

import ast
import logging
import re
import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress

import pyarrow as pa

from ingest.errors import SourceError
from ingest.sources.labels import NameRow
from ingest.sources.request import Request

# Only the plain way of writing a number is one: "007" and "1e3" are names.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"[-+]?([0-9]*\.[0-9]+([eE][-+]?[0-9]+)?|[0-9]+[eE][-+][0-9]+)")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}[,.][0-9]{3}")
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}(('[0-9]{3})+([.,][0-9]+)?|(,[0-9]{3})+\.[0-9]+)")
_NO_VALUE = re.compile(r"n/?a|nan|null|[-+]?inf(inity)?|#.*|[-?]", re.IGNORECASE)
_log = logging.getLogger("ingest")


def are_numbers(texts: Collection[str | None]) -> bool:
    return all(_INTEGER.fullmatch(text) or _DECIMAL.fullmatch(text) for text in texts if text)


def typed(
    name: str, texts: Sequence[str | None], request: Request, name_row: NameRow, separator: str = ""
) -> pa.Array:
    """Integers, numbers or lists if it holds nothing else; otherwise names."""
    distinct, classes = {text for text in texts if text}, request.classes
    names = pa.array((text or None for text in texts), pa.large_string())
    if not distinct or (classes is not None and distinct <= set(classes)):
        return names
    if all(text[0] + text[-1] == "[]" for text in distinct):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, OverflowError):
            lists = {text: ast.literal_eval(text) for text in distinct}
            return pa.array([lists.get(text or "") for text in texts])
    if request.tags:
        return names

    def refuse(odd: Collection[str], problem: str) -> SourceError:
        row = next(row for row, text in enumerate(texts) if text in odd)
        return SourceError(
            f"{name_row(row)}: {name!r} is {texts[row]!r} here, {problem}. "
            "Mend it, or if these are names, list them in classes="
        )

    plain = {text: _ungrouped(text) for text in distinct}
    others = {text for text in distinct if not _INTEGER.fullmatch(plain[text])}
    commas = {text for text in others if separator and _DECIMAL_COMMA.fullmatch(plain[text])}
    decimals = commas | {text for text in others if _DECIMAL.fullmatch(plain[text])}
    # Where semicolons part the cells, a point is as likely to group thousands.
    marked = commas or (decimals if separator == ";" and others != distinct else set())
    if marked and all(_THOUSANDS.fullmatch(text) for text in marked):
        raise refuse(marked, "whose mark could be for thousands or decimals")
    if words := others - decimals:
        numbers = decimals or distinct - others
        if decimals or (numbers and all(map(_NO_VALUE.fullmatch, words))):
            raise refuse(words, f"but a number like {min(numbers)} elsewhere")
        if len(numbers) > 2 * len(words):
            _log.warning("%r holds numbers, but also %r, so all are class names", name, min(words))
        return names
    values = {t: (float if decimals else int)(plain[t].replace(",", ".")) for t in distinct}
    if decimals and all(float(value).is_integer() for value in values.values()):
        if classes:
            values = {text: int(value) for text, value in values.items()}
        else:
            _log.warning(
                "%r holds whole numbers written like %s, so the labels are float32. "
                "If they are class ids, pass classes=",
                name,
                min(decimals),
            )
    return pa.array([values.get(text or "") for text in texts])


def _ungrouped(text: str) -> str:
    """With ASCII digits, and without marks for thousands that can be nothing else."""
    if not text.isascii():
        wide = re.sub("[\uff0c-\uff19]", lambda m: unicodedata.normalize("NFKC", m[0]), text)
        text = re.sub("[\xa0\u202f\u2019]", "'", wide).replace("\u2212", "-")
    if not _GROUPED.fullmatch(text):
        return text
    return text.replace("'" if "'" in text else ",", "")
