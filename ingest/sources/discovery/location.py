"""A location as formats see it while they look for their evidence. Each part is listed once."""

import os
import posixpath
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice

import pyarrow as pa

from ingest.errors import SourceError
from ingest.sources.discovery.walk import (
    PATH,
    Entries,
    Paths,
    ending_of,
    entries_of,
    path_column,
    stem_of,
)
from ingest.sources.labels import columns
from ingest.sources.request import Request
from ingest.sources.split_names import find_split, match_split, split_meant, twin_splits
from ingest.storage import GZIP_MAGIC, File
from ingest.storage.receipts import is_predictions

_HEAD_BYTES = 4096
_MOST_LOOKED_INTO = 64
_HANDFUL = 8
_ALSO_SPLITS = ("dev", "eval", "evaluation", "trainval", "holdout")


class Location:
    """A folder that formats look into. If it stands for `given` files, it lists nothing."""

    def __init__(
        self, request: Request, path: str, given: Sequence[File] = (), is_split: bool = False
    ) -> None:
        self.request, self.storage, self.path, self.given = request, request.storage, path, given
        self.name = posixpath.basename(path)
        self.where = request.storage.uri(path)
        self.is_split = is_split
        """Whether `split=` chose this folder. Its own request then names no split."""
        self.is_wrapped = False
        self._below: dict[str, Location] = {}
        self._heads: dict[str, bytes] = {}

    @cached_property
    def entries(self) -> Entries:
        if self.given:
            return _no_entries()
        return entries_of(self.storage, self.path, self.request.media or "images")

    @property
    def folders(self) -> list[str]:
        """The visible subfolders, in byte order."""
        return self.entries.folders

    @cached_property
    def images(self) -> Sequence[str]:
        return Paths(self.entries.images[PATH])

    @cached_property
    def files(self) -> list[str]:
        """The files that are not images, in byte order, without ingest's own predictions."""
        names = (n for n in self.entries.others if not is_predictions(self.storage, self.join(n)))
        return sorted(names, key=os.fsencode)

    def file(self, name: str) -> str | None:
        """Returns the path of the file that has this name in any letter case."""
        found = name if name in self.files else self._files_in_lower_case.get(name.lower())
        return found and self.join(found)

    @cached_property
    def _files_in_lower_case(self) -> dict[str, str]:
        return {name.lower(): name for name in self.files}

    @cached_property
    def text_files(self) -> dict[str, str]:
        """The path of each file that ends in .txt, by its stem."""
        return {stem_of(name): self.join(name) for name in self.files if ending_of(name) == ".txt"}

    def join(self, name: str) -> str:
        return posixpath.join(self.path, name)

    def below(self, name: str) -> "Location":
        if name not in self._below:
            self._below[name] = Location(self.request, self.join(name))
        return self._below[name]

    def find(self, *ways: str) -> "Location | None":
        """Returns the first of these folders that is there, in any letter case, such as "a/b"."""
        for way in ways:
            first, _, rest = way.partition("/")
            if (name := columns.match([first], self.folders)) is not None and (
                found := self.below(name).find(rest) if rest else self.below(name)
            ):
                return found
        return None

    @cached_property
    def above(self) -> "Location":
        """The parent folder, which lists nothing if it may not be read."""
        parent = Location(self.request, posixpath.dirname(self.path))
        try:
            _ = parent.folders
        except SourceError:
            parent.entries = _no_entries()
        return parent

    @cached_property
    def of_split(self) -> "Location | None":
        """The folder of the split that was asked for."""
        split = self.request.split
        if split is None or not match_split(split, self.folders):
            return None
        path = self.join(find_split(split, self.folders, self.where))
        return Location(replace(self.request, split=None), path, is_split=True).undoubled

    @property
    def undoubled(self) -> "Location":
        """The inner folder, where an archive `train.zip` has unpacked to `train/train`."""
        if self.folders != [self.name] or self.images:
            return self
        return Location(self.request, self.join(self.name), is_split=self.is_split)

    @cached_property
    def split_folders(self) -> list[str]:
        named = [name for name in self.folders if split_meant(name)]
        if named:
            named += [name for name in self.folders if name.lower() in _ALSO_SPLITS]
        named = named or [*twin_splits(self.folders)]
        others = [name for name in self.folders if name not in named]
        if len(named) != 1 or not others:
            return named
        # COCO and Pascal VOC have a class "train", whose folder then looks like the others.
        is_flat = bool(self.below(named[0]).images)
        alike = [
            other
            for other in map(self.below, others[:_HANDFUL])
            if other.first_with_images and bool(other.images) == is_flat
        ]
        return [] if len(alike) > (0 if is_flat else 2) else named

    @property
    def wrapped(self) -> "Location | None":
        """The folder into which an archive unpacks, or a repository's `data`."""
        if len(self.folders) != 1 and "data" not in self.folders:
            return None
        if self.split_folders:
            return None
        inner = self.below("data" if "data" in self.folders else self.folders[0])
        inner.is_wrapped = True
        return inner

    def tree(self) -> Iterator["Location"]:
        """Returns this folder and the first of those below it, depth first."""

        def walk(location: Location) -> Iterator[Location]:
            yield location
            for name in location.folders:
                yield from walk(location.below(name))

        return islice(walk(self), _MOST_LOOKED_INTO)

    @cached_property
    def first_with_images(self) -> "Location | None":
        return next((location for location in self.tree() if location.images), None)

    @cached_property
    def has_image_folders(self) -> bool:
        """Whether its images lie in several folders that could be classes."""
        if self.images or self.split_folders:
            return False
        filled = (
            name for name in self.folders[:_MOST_LOOKED_INTO] if self.below(name).first_with_images
        )
        return len([*islice(filled, 2)]) == 2

    @cached_property
    def has_many_images(self) -> bool:
        """Whether it holds more images than would illustrate a README."""
        count = 0
        return any((count := count + len(location.images)) > _HANDFUL for location in self.tree())

    def head(self, files: Sequence[File]) -> bytes:
        """Returns the start of the first file that is not empty, unpacked if it is gzipped."""
        file = max(files[:8], key=lambda file: bool(file.size))
        if file.path not in self._heads:
            head = self.storage.head(file, _HEAD_BYTES)
            if head.startswith(GZIP_MAGIC):
                with suppress(zlib.error):
                    head = zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
            self._heads[file.path] = head
        return self._heads[file.path]


def _no_entries() -> Entries:
    return Entries([], pa.table({PATH: path_column([])}), [], Counter())
