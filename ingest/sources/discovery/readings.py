"""What a format states: the evidence that it finds in a place, how that opens, and its splits."""

from collections.abc import Callable, Collection, Iterable
from enum import IntEnum, auto
from typing import NamedTuple, NoReturn

from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location


class Evidence(IntEnum):
    """How surely data is of a format.

    The strongest wins, and from `SERIES` on a tie is an error.
    """

    NONE = auto()
    """There is no evidence, so opening will say what is missing."""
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
    """The words that complete "read as this format, because …"."""
    open: Callable[[], Catalog]
    splits: Callable[[], Collection[str]] = tuple


class Format(NamedTuple):
    names: tuple[str, ...]
    """The names that `format=` takes for it. It is then the only format asked."""
    recognise: Callable[[Location], Iterable[Reading]]
    options: tuple[str, ...] = ()
    """Its own arguments of `open`, which it finds in `request.options`."""


def refuse(message: str) -> NoReturn:
    """Raises a `SourceError`. It is the opener of data that is recognised but cannot be read."""
    raise SourceError(message)
