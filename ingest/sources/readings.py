"""What a format states: the evidence that it finds in a place, how that opens, and its splits."""

from collections.abc import Callable, Collection, Iterable
from enum import IntEnum, auto
from typing import NamedTuple, NoReturn

from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.places import Place


class Evidence(IntEnum):
    """The strongest wins. From `SERIES` on, two that are as strong are an error."""

    NONE = auto()
    """Opening will say what is missing."""
    TABLE = auto()
    """A file whose name could be a manifest's."""
    ARCHIVE = auto()
    """A file whose name could be a shard's."""
    FEW_IMAGES = auto()
    SERIES = auto()
    """Numbered shards."""
    IMAGES = auto()
    LISTED = auto()
    """A manifest that finds its images."""
    LAYOUT = auto()
    """Folders and files that fit each other."""
    DESCRIPTION = auto()
    """A file, or a file's first bytes, that only this format has."""
    ARGUMENT = auto()


class Reading(NamedTuple):
    format: str
    evidence: Evidence
    reason: str
    """Completes "read as this format, because …"."""
    open: Callable[[], Catalog]
    splits: Callable[[], Collection[str]] = tuple


class Format(NamedTuple):
    names: tuple[str, ...]
    """That `format=` takes. It is then the only one asked, and `request.format` says so."""
    recognise: Callable[[Place], Iterable[Reading]]


def refuse(message: str) -> NoReturn:
    """Opens what is recognised, but cannot be read as it was asked for."""
    raise SourceError(message)
