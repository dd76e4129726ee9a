"""What a dataset holds, whatever its files are called: its digest, and its repeated images.

Each answer takes a pass over the data, and is kept in the cache until a file changes. A source of
thousands of samples is read on Ray, so connect first.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

import ingest
from actors import blocks
from actors.blocks.failures import BadSample
from actors.kinds import Settings
from actors.kinds.schema import IMAGE, Schema
from ingest.sources.scan import survey
from ingest.storage.cache import key_of
from ingest.tools.checker.findings import describe_image

_DIGEST = pa.binary(16)


def content_digest(source: ingest.Source) -> str:
    """Returns a digest of the samples' bytes and labels, their order, and the classes' names.

    It stays the same when the dataset is moved, copied or touched.

    Args:
        source: The samples.
    """
    digests = _survey(source, "reading the data", "content 1", _content_digests)
    return key_of(source.classes, xxhash.xxh3_128_hexdigest(b"".join(digests.to_pylist())))


def find_copies(*sources: ingest.Source) -> list[list[tuple[int, int]]]:
    """Finds the samples that have the same pixels. A bad sample is no copy.

    Args:
        *sources: The sources to look within and between.

    Returns:
        A list for each set of copies, with each sample as (number of its source, id).
    """
    return equal_sets([*map(_digests_of_pixels, sources)])


def pixel_digests(source: ingest.Source) -> np.ndarray:
    """Returns 16 bytes for each sample, which are equal for equal pixels, and zero if it is bad.

    Runs store them, so they must not change.

    Args:
        source: The samples.
    """
    return np.array([digest or b"" for digest in _digests_of_pixels(source).to_pylist()], "S16")


def _digests_of_pixels(source: ingest.Source) -> pa.Array:
    return _survey(source, "looking for copies", "pixels 1", _pixel_digests)


def equal_sets(digests: Sequence[pa.Array]) -> list[list[tuple[int, int]]]:
    """Returns the places, as (array, row), of each digest that occurs more than once."""
    ordered = pa.concat_arrays(digests).drop_null().sort()
    repeated = ordered[1:].filter(pc.equal(ordered[1:], ordered[:-1]))
    places: dict[bytes, list[tuple[int, int]]] = {}
    for number, own in enumerate(digests):
        for row in np.flatnonzero(pc.is_in(own, repeated)).tolist():
            places.setdefault(own[row].as_py(), []).append((number, row))
    return [*places.values()]


def _survey(
    source: ingest.Source,
    title: str,
    question: str,
    digests_of: Callable[[Schema, pa.Table], Sequence[bytes | None]],
) -> pa.Array:
    if not len(source):
        return pa.array([], _DIGEST)
    schema = source.schema

    def ask(block: pa.Table) -> pa.Table:
        return pa.table({"digest": pa.array(digests_of(schema, block), _DIGEST)})

    found = survey(source.catalog, title, f"{question} {sorted(schema)}", ask)
    return blocks.whole(found["digest"])


def _content_digests(schema: Schema, block: pa.Table) -> list[bytes]:
    digests = [xxhash.xxh3_128() for _ in range(len(block))]
    for name in sorted(schema):
        column = blocks.whole(block[name])
        for part in column.flatten() if column.type == blocks.ARRAYS else [column]:
            for digest, value in zip(digests, part.to_pylist(), strict=True):
                is_file = isinstance(value, bytes)
                digest.update(xxhash.xxh3_128_digest(value if is_file else ascii(value).encode()))
    return [digest.digest() for digest in digests]


def _pixel_digests(schema: Schema, block: pa.Table) -> list[bytes | None]:
    images = blocks.cells_of(block, IMAGE)
    digests: list[bytes | None] = [None] * len(block)
    for row in np.flatnonzero(block[blocks.FAILURE].is_null()).tolist():
        # Pixels that do not convert to RGB, such as 12 bits in 16, are compared as stored.
        for settings in (Settings(), Settings(as_stored=True)):
            with suppress(BadSample):
                digests[row] = describe_image(images(row).value, settings)[0]["digest"]
                break
    return digests
