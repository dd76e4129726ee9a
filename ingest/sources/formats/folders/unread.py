"""Refuses images that would open without the annotations beside them, which no format has read."""

import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import cache

from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.shard_lists import splits_named, visible
from ingest.sources.discovery.walk import ending_of, is_image_name, spread, stem_of, tree_of
from ingest.sources.split_names import split_meant
from ingest.storage.receipts import is_predictions

_TEXT = ".txt", ".json", ".jsonl", ".ndjson", ".xml", ".csv", ".tsv", ".yaml", ".yml", ".odgt"
_ONLY_ANNOTATIONS = ".mat", ".pts", ".geojson", ".cat", ".roi"
_TELLING = re.compile(r"annot|label|^ann$|^gt|gt$|truth|bbox|json|xml|split", re.IGNORECASE)
_LABELS = re.compile(
    r"(.*(labels|annotations|ground_?truth)|train|val)\.(txt|json|xml|mat|np[yz]|pkl|xlsx?)",
    re.IGNORECASE,
)
"""The names of files that hold labels, unless they only list paths."""
_OTHER_MATTERS = re.compile(r"readme|licen[sc]e|submission|md5|sha\d|checksum", re.IGNORECASE)
_GEOMETRY = re.compile(
    r'"(shapes|objects|b?box(es|2d)?|bounding_?box(es)?|points|keypoints|polygons?|segmentation'
    r'|regions|coordinates|annotations|xmin|x1)"\s*:\s*[\[{\d]|<(bndbox|box|polygon|object)\b',
    re.IGNORECASE,
)
_CLASS = re.compile(r'"(labels?|class(es)?|category|tags)"\s*:|\A\s*\d+\s*\Z', re.IGNORECASE)
_FOUR_NUMBERS = re.compile(r"(?m)(^|[ \t,;])(-?[\d.]+[ \t,;]+){3}-?[\d.]+")
_OURS = re.compile(r'\s*\{\s*"location".*"warnings"', re.DOTALL)
_PEEKED_BYTES, _MOST_LOOKED_AT, _TELLING_LENGTH = 1 << 16, 32, 6


def refuse_annotations(searched: Sequence[Location], catalog: Catalog) -> None:
    """Refuses a folder of images if files near it describe these.

    `searched` leads from the location that the user gave to the folder. Class folders have their
    labels, so there only objects count.
    """
    request, storage = searched[0].request, searched[0].storage
    has_classes = len(catalog.classes or ()) > 1 and catalog.listed_labels() is not None
    if request.format or request.label == () or request.classes or request.caption:
        return

    @cache
    def images() -> tuple[set[str], set[str]]:
        """Returns their names and their stems, in lower case."""
        names = {posixpath.basename(path).lower() for path in catalog.files()}
        return names, {*map(stem_of, names)}

    def is_sidecar(path: str) -> bool:  # such as a.txt, a.jpg.json or gt_a.txt
        stem = re.sub(r"^gt_|_(gt|labels?)$", "", stem_of(posixpath.basename(path)).lower())
        return any(stem in known for known in images())

    def is_unread(path: str, text: str) -> bool:
        if describes_an_image(path, text, has_classes) and is_sidecar(path):
            return True
        if has_classes and not _GEOMETRY.search(text):
            return False
        is_named = not has_classes and _LABELS.fullmatch(posixpath.basename(path))
        is_about = is_named or (_names_an_image(text, *images()) and not is_sidecar(path))
        return bool(is_about) and not _only_lists(text, images()[1])

    for file in storage.files(_some_of_each_kind(searched, catalog, has_classes)):
        text = as_text(storage.head(file, _PEEKED_BYTES)).lower()
        if not (file.size or has_classes or ending_of(file.path) == ".txt"):
            raise SourceError(
                f"{storage.uri(file.path)} is empty, as after a failed export. For the images "
                "alone, pass label=False"
            )
        if is_unread(file.path, text):
            way_out = (
                "format='class_folders' for the folders as classes, or " if has_classes else ""
            )
            if ending_of(file.path) == ".txt" and is_sidecar(file.path):
                way_out += "caption=True if such files are captions, or "
            raise SourceError(
                f"{storage.uri(file.path)} holds annotations of the images, in a form that is not "
                f"read. Export them as COCO, or pass {way_out}label=False for the images alone"
            )


def as_text(head: bytes) -> str:
    """Decodes a file's start well enough to tell keys, numbers and words apart."""
    return head.decode(json.detect_encoding(head), "replace")


def _some_of_each_kind(
    searched: Sequence[Location], catalog: Catalog, has_classes: bool
) -> list[str]:
    """Returns a few candidates of each ending, both with and without a telling name."""
    kinds: dict[tuple[str, bool], list[str]] = {}
    for path in sorted({*_candidates(searched, catalog, has_classes)}):
        if not is_predictions(searched[0].storage, path):
            is_named = bool(_TELLING.search(stem_of(posixpath.basename(path))))
            kinds.setdefault((ending_of(path), is_named), []).append(path)
    return [path for paths in kinds.values() for path in spread(paths, _MOST_LOOKED_AT)]


def _candidates(searched: Sequence[Location], catalog: Catalog, has_classes: bool) -> Iterator[str]:
    at = max(n for n, one in enumerate(searched) if not n or one.is_split)
    scope = searched[at]
    split = split_meant(searched[at].name) if at else None
    found = [*map(scope.join, scope.files)]
    if catalog.ignored.get("not an image", 0) > len(visible(scope.files)):
        found = [*map(scope.join, tree_of(scope.storage, scope.path).others)]
    for outer in () if has_classes else searched[:at]:
        near = [outer.below(name).tree() for name in outer.folders if _TELLING.search(name)]
        for folder in (outer, *(part for tree in near for part in tree)):
            for name in folder.files:
                named = {*map(split_meant, splits_named([folder.join(name)[len(outer.path) :]]))}
                # A file of no split may list the images that are to be predicted.
                if split in named or not (named or split == "test"):
                    found.append(folder.join(name))
    for path in found:
        name = posixpath.basename(path)
        is_possible = ending_of(name) in (*_TEXT, *_ONLY_ANNOTATIONS) or _LABELS.fullmatch(name)
        is_table_of_tests = split_meant(scope.name) == "test" and ending_of(name) in (
            ".csv",
            ".tsv",
        )
        if is_possible and not (name[0] == "." or is_table_of_tests or _OTHER_MATTERS.search(name)):
            yield path


def describes_an_image(path: str, text: str, has_classes: bool = False) -> bool:
    """Whether a file's start holds objects or a class. Captions and camera data do not count."""
    if ending_of(path) in _ONLY_ANNOTATIONS or _GEOMETRY.search(text):
        return True
    has_numbers = ending_of(path) in (".txt", ".csv", ".tsv") and _FOUR_NUMBERS.search(text)
    return bool(has_numbers or (not has_classes and _CLASS.search(text)))


def _only_lists(text: str, stems: set[str]) -> bool:
    """Whether it is no more than a list of paths, or the report of `ingest check`."""
    lines = filter(None, map(str.strip, text.splitlines()[1:-1] or text.splitlines()))
    is_list = all((is_image_name(line) and "," not in line) or line in stems for line in lines)
    return is_list or bool(_OURS.match(text))


def _names_an_image(text: str, names: set[str], stems: set[str]) -> bool:
    words = {
        word.strip()
        for pattern in (r"[\w.-]+", r'[^\\/"<>,;\t\n]+')
        for word in re.findall(pattern, text)
    }
    return any(word in names or (len(word) >= _TELLING_LENGTH and word in stems) for word in words)
