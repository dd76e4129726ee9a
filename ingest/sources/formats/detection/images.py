"""What the formats of detection share: finding the images that their annotations speak of."""

import os
import posixpath
from collections.abc import Mapping, Sequence

import pyarrow as pa

from ingest.errors import ConfigError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.walk import PATH, Walker
from ingest.sources.labels.classes import Labels
from ingest.sources.readers.files import FileCatalog, file_table, join
from ingest.sources.request import Request
from ingest.sources.wrappers.annotated import Annotated


def wants_objects(location: Location) -> bool:
    """Whether to read objects.

    If the user asks for no labels or for columns, other formats take over.
    """
    request = location.request
    return bool(
        location.given or request.format or not (request.label == () or request.names_columns)
    )


def images_below(request: Request, folder: str) -> list[str]:
    table = Walker(request.storage).images_below(folder, "")
    return [*map(os.fsdecode, table[PATH].to_pylist())]


def stem_of(name: str) -> str:
    return posixpath.splitext(name)[0]


def annotated(
    request: Request,
    root: str,
    names: Sequence[str],
    table: pa.Table,
    where: str,
    ignored: Mapping[str, int],
) -> Catalog:
    """`names` start from `root`. `ignored` counts the files that are no samples."""
    if request.names_columns:
        raise ConfigError(f"{where} has objects, and no columns for image=, label= or columns=")
    images = FileCatalog(request, join(root, ""), file_table(names), Labels(), ignored=ignored)
    return images if request.label == () else Annotated(images, table, where, request)
