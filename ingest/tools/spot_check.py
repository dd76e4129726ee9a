"""A quick look at a source before it is copied, and the errors of its bad samples."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

import ingest
from actors import blocks
from ingest.errors import error_for
from ingest.sources.scan import read_in_pieces

_PROBED, _PROBED_CHUNKS = 32, 3
REMEDY = "`ingest check --json` lists all bad samples, and exclude= leaves them out"


class Probe(NamedTuple):
    identity: str
    """A digest of all names and labels, and of the content of some evenly spaced images."""
    image_bytes: float


def probe(source: ingest.Source, location: str, *, takes_videos: bool = False) -> Probe:
    """Reads a few of a source's images, and returns a digest of them and their mean size.

    Args:
        source: The samples.
        location: Where they were opened, for messages.
        takes_videos: Whether videos will do too.

    Raises:
        ConfigError: The samples are no images.
        SourceError: There are no samples.
    """
    catalog = source.catalog
    held = catalog.schema.lead.samples
    if held != "images" and not (held == "videos" and takes_videos):
        raise ingest.ConfigError(f"{location} holds {held}, not images")
    if not len(source):
        raise ingest.SourceError(f"{location} has no samples left")
    count = min(len(source), _PROBED_CHUNKS if catalog.chunks else _PROBED)
    digest = xxhash.xxh3_64()

    def measure(block: pa.Table) -> int:
        content = blocks.BytesReader(blocks.whole(block[catalog.schema.lead_name])).span(
            0, len(block)
        )
        digest.update(content.data)
        return len(content)

    ids = np.linspace(0, len(source) - 1, count).astype(np.int64)
    size = sum(read_in_pieces(catalog, ids, measure))
    return Probe(catalog.fingerprint + digest.hexdigest(), size / count)


def raise_failures(source: ingest.Source, block: pa.Table) -> None:
    for sample, failure in zip(block["index"], block[blocks.FAILURE], strict=True):
        if failure.is_valid:
            raise bad_sample(source, sample.as_py(), failure.as_py())


def bad_sample(source: ingest.Source, sample: int, failure: blocks.Failure) -> ingest.IngestError:
    """Returns the sample's error, with advice on how to leave bad samples out."""
    return error_for(failure, source.name(sample), REMEDY)
