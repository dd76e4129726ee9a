"""The text files that describe a dataset."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ingest.errors import SourceError
from ingest.storage import Storage, check_length, reading

_MOST_DEPTH = 64
TOO_DEEP = f"it is nested deeper than the limit of {_MOST_DEPTH} levels"
_STEP_BYTES = 1 << 20


@contextmanager
def open_text(
    storage: Storage, path: str, encoding: str | None = None
) -> Iterator[io.TextIOWrapper]:
    """Opens Unicode in any form, unless `encoding` says otherwise. Lines keep their own ends."""
    with reading(storage.uri(path)):
        file = storage.file(path)
        check_length(file.size)
        raw = storage.stream(file)
        encoding = encoding or json.detect_encoding(raw.peek(4)[:4])
        with io.TextIOWrapper(raw, encoding, newline="") as text:
            try:
                yield text
            except UnicodeDecodeError as error:
                end = raw.tell() - len(error.object) + error.start
                raw.seek(0)
                pieces = (raw.read(min(_STEP_BYTES, end - at)) for at in range(0, end, _STEP_BYTES))
                line = 1 + sum(piece.count(b"\n") for piece in pieces)
                raise SourceError(
                    f"{storage.uri(path)}, line {line}: the text is not {error.encoding}. "
                    "Save it as UTF-8, or name a manifest's encoding, as in encoding='cp1252'"
                ) from None


def read_text(storage: Storage, path: str, encoding: str | None = None) -> str:
    with open_text(storage, path, encoding) as text:
        return "".join(iter(lambda: text.read(_STEP_BYTES), ""))


def shallow(value: Any) -> Any:
    """Returns the value, unless it is so deep that whatever walks it later could overflow its
    stack."""
    level = [value]
    for _ in range(_MOST_DEPTH + 1):
        if not (level := [inner for inner in level if isinstance(inner, list | tuple | dict)]):
            return value
        level = [v for inner in level for v in (inner.values() if type(inner) is dict else inner)]
    raise ValueError(TOO_DEEP)


def parse_json(text: str) -> Any:
    """Parses a sample's own JSON, which travels on into batches. It raises `ValueError`."""
    try:
        return shallow(json.loads(text))
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def read_json(storage: Storage, path: str) -> Any:
    text = read_text(storage, path)
    with described_by(storage.uri(path), "JSON"):
        return json.loads(text)


@contextmanager
def described_by(where: str, kind: str) -> Iterator[None]:
    """Turns errors from picking values out of a document of the wrong shape into a
    `SourceError`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        cause = TOO_DEEP if isinstance(error, RecursionError) else cause
        raise SourceError(f"{where} cannot be read as {kind}: {cause}") from None
