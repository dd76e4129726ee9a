"""The small files that describe a dataset."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ingest.errors import SourceError
from ingest.storage import Storage, check_length, reading


def read_text(
    storage: Storage, path: str, encoding: str | None = None, most_bytes: int | None = None
) -> str:
    """Unicode in any form, unless `encoding` says otherwise. `most_bytes` keeps the first lines."""
    with reading(storage.uri(path)):
        file = storage.file(path)
        check_length(file.size)
        data = bytes(storage.fetch(file, 0, min(file.size, most_bytes or file.size)))
    try:
        if len(data) < file.size:
            text = data.decode(encoding or json.detect_encoding(data), "ignore")
            return text[: text.rfind("\n") + 1]
        return data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SourceError(
            f"{storage.uri(path)}, line {line}: the text is not {error.encoding}. "
            "Save it as UTF-8, or name a manifest's encoding, as in encoding='cp1252'"
        ) from None


def read_json(storage: Storage, path: str) -> Any:
    text = read_text(storage, path)
    with described_by(storage.uri(path), "JSON"):
        return json.loads(text)


@contextmanager
def described_by(where: str, kind: str) -> Iterator[None]:
    """For picking values out of a document that may have any shape."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise SourceError(f"{where} cannot be read as {kind}: {cause}") from None
