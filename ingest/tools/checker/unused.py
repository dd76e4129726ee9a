"""Finds the files of a dataset that no split uses."""

import posixpath
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import ingest
from actors.blocks.failures import Unreadable
from ingest.sources.discovery.walk import is_image_name, tree_of
from ingest.storage.locations import path_in, storage_at


def unused_files(
    location: str, sources: Iterable[ingest.Source], documents: set[str], filesystem: Any = None
) -> dict[str, list[str]]:
    """Returns them by kind, as paths from the location. Only a folder of images or shards has any.

    `documents` are the paths of the files of labels and descriptions that were read.
    """
    storage = storage_at(location, filesystem, None)
    root, found = path_in(storage, location), dict[str, list[str]]()
    with suppress(Unreadable):  # it is a pattern
        if storage.stat(root) is None:
            tree = tree_of(storage, root)
            used = {*map(storage.uri, documents)}
            for source in sources:
                used.update(source.catalog.files())
            for name in (*tree.images, *tree.others):
                if storage.uri(posixpath.join(root, name)) not in used:
                    found.setdefault(_kind(name), []).append(name)
    return dict(sorted(found.items()))


def _kind(name: str) -> str:
    if is_image_name(name):
        return "images"
    ending = posixpath.splitext(name)[1].lower()
    return f"{ending} files" if ending else "files without an ending"
