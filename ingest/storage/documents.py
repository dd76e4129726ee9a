"""The text files that describe a dataset. `open_text` decodes all of them."""

import io
import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from xml.etree import ElementTree

import yaml

from ingest.errors import SourceError
from ingest.storage import Storage, check_length, reading

_MOST_DEPTH = 64
TOO_DEEP = f"it is nested deeper than the limit of {_MOST_DEPTH} levels"
_STEP_BYTES = 1 << 20
_MOST_YAML = 1 << 22
"""The limit on its characters, and on its values once aliases are written out."""
_DECLARED = re.compile(rb"""<\?xml[^>]*encoding=["'](?!utf)([\w.-]+)""", re.IGNORECASE)
_MISSHAPEN = LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError
_used: ContextVar[set[str] | None] = ContextVar("used", default=None)


@contextmanager
def recording() -> Iterator[set[str]]:
    """Gathers the paths of the documents that this thread opens, or marks as used."""
    token = _used.set(paths := set[str]())
    try:
        yield paths
    finally:
        _used.reset(token)


def mark_used(paths: Iterable[str]) -> None:
    if (used := _used.get()) is not None:
        used.update(paths)


@contextmanager
def open_text(
    storage: Storage, path: str, encoding: str | None = None
) -> Iterator[io.TextIOWrapper]:
    """Opens Unicode in any form, unless `encoding` says otherwise. Lines keep their own ends."""
    with reading(storage.uri(path)):
        file = storage.file(path)
        check_length(file.size)
        raw = storage.stream(file)
        mark_used([path])
        declared = _DECLARED.match(head := raw.peek(256))
        encoding = encoding or (declared[1].decode() if declared else json.detect_encoding(head))
        with described_by(storage.uri(path), "text"):
            text = io.TextIOWrapper(raw, encoding, newline="")
        with text:
            try:
                yield text
            except UnicodeDecodeError as error:
                end = raw.tell() - len(error.object) + error.start
                raw.seek(0)
                pieces = (raw.read(min(_STEP_BYTES, end - at)) for at in range(0, end, _STEP_BYTES))
                line = 1 + sum(piece.count(b"\n") for piece in pieces)
                raise SourceError(
                    f"{storage.uri(path)}, line {line}: the text is not {error.encoding}. "
                    "Save it as UTF-8, or name its encoding, as in encoding='cp1252'"
                ) from None


def read_text(storage: Storage, path: str, encoding: str | None = None) -> str:
    with open_text(storage, path, encoding) as text:
        return "".join(iter(lambda: text.read(_STEP_BYTES), ""))


def read_lines(storage: Storage, path: str, encoding: str | None = None) -> list[str]:
    """Returns the lines that are not blank, stripped, and without the mark that ends a DOS file."""
    lines = read_text(storage, path, encoding).rstrip("\x1a").splitlines()
    return [*filter(None, map(str.strip, lines))]


def read_utf8(storage: Storage, path: str, encoding: str | None = None) -> memoryview:
    """Returns the text as UTF-8, which for a large file takes less memory than a string."""
    data = bytearray()
    with open_text(storage, path, encoding) as text:
        while piece := text.read(_STEP_BYTES):
            data += piece.encode()
    return memoryview(data)


def read_xml(storage: Storage, path: str, encoding: str | None = None) -> ElementTree.Element:
    """Returns the root, without namespaces. The parser refuses entities that swell."""
    try:
        root = ElementTree.fromstring(read_text(storage, path, encoding).strip())
    except ElementTree.ParseError as error:
        raise SourceError(f"{storage.uri(path)} cannot be read as XML: {error}") from None
    for element in root.iter() if "}" in root.tag else ():
        element.tag = element.tag.rpartition("}")[2]
    return root


def parse_yaml(text: str) -> Any:
    """Parses YAML, or raises `ValueError`. Every value stays text, so a class may be "no"."""
    if len(text) > _MOST_YAML:
        raise ValueError(f"it is longer than the limit of {_MOST_YAML:,} characters")
    values = 0
    sizes = dict[str | None, int]()
    unclosed = []
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if isinstance(event, yaml.CollectionStartEvent):
                unclosed.append((event.anchor, values))
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, start = unclosed.pop()
                sizes[anchor] = values - start
            if len(unclosed) > _MOST_DEPTH:
                raise ValueError(TOO_DEEP)
            if values > _MOST_YAML:
                raise ValueError(f"its aliases swell past the limit of {_MOST_YAML:,} values")
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


def shallow(value: Any) -> Any:
    """Returns the value, or refuses one so deep that walking it could overflow the stack."""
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


def read_json(storage: Storage, path: str, encoding: str | None = None) -> Any:
    text = read_text(storage, path, encoding)
    with described_by(storage.uri(path), "JSON"):
        return json.loads(text)


def read_record(storage: Storage, path: str, version: int, last_key: str, command: str) -> Any:
    """Returns the JSON file that describes the output of one of ingest's commands.

    Args:
        storage: Where it lies.
        path: The file.
        version: The latest version that can be read.
        last_key: The key that the command writes when it has finished.
        command: The command's name.
    """
    found = read_json(storage, path)
    folder = storage.uri(posixpath.dirname(path))
    with described_by(storage.uri(path), f"the record of `ingest {command}`"):
        if found["version"] > version:
            raise SourceError(f"{folder} is of version {found['version']}; upgrade ray-ingest")
    if last_key not in found:
        raise SourceError(f"{folder} is unfinished; run `ingest {command}` again")
    return found


@contextmanager
def described_by(where: str, kind: str) -> Iterator[None]:
    """Turns the errors that a document of the wrong shape causes into a `SourceError`."""
    try:
        yield
    except _MISSHAPEN as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        cause = TOO_DEEP if isinstance(error, RecursionError) else cause
        raise SourceError(f"{where} cannot be read as {kind}: {cause}") from None
