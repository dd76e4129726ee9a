"""Ranges of files, and which of them one request can fetch."""

from collections.abc import Sequence
from typing import NamedTuple

from ingest.storage.drivers import File

BRIDGED_BYTES = 4096
"""Ranges this close together are cheaper to fetch as one."""
PART_BYTES = 8 << 20
"""No request asks for more bytes than this."""


class Span(NamedTuple):
    file: File
    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


def joined(spans: Sequence[Span]) -> list[tuple[Span, list[int]]]:
    """Joins spans that lie close together.

    It returns the covering spans in the order of first need, each with the numbers of the spans in
    it.
    """
    covers: list[tuple[Span, list[int]]] = []
    for number in sorted(range(len(spans)), key=spans.__getitem__):
        span = spans[number]
        if covers and (last := covers[-1][0]).file == span.file:
            length = max(last.end, span.end) - last.offset
            if span.offset <= last.end + BRIDGED_BYTES and length <= PART_BYTES:
                members = covers[-1][1]
                members.append(number)
                covers[-1] = Span(span.file, last.offset, length), members
                continue
        covers.append((span, [number]))
    return sorted(covers, key=lambda cover: min(cover[1]))
