"""A CSV, JSONL or text file that lists images, with a class, numbers or a label map for each."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

from ingest.errors import IngestError, SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery import shard_lists, split_columns
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading, refuse
from ingest.sources.discovery.shard_lists import MANIFEST_NAME, splits_named
from ingest.sources.discovery.walk import Paths
from ingest.sources.formats.manifest.boxes import open_boxes
from ingest.sources.formats.manifest.class_columns import open_class_columns
from ingest.sources.formats.manifest.file_paths import TABLE_FOLDERS
from ingest.sources.formats.manifest.samples import Manifest
from ingest.sources.readers.files import join
from ingest.sources.request import Request
from ingest.sources.split_names import match_split, split_meant, summarise

_OTHER_ENDINGS = (".txt", ".json", ".lst")
_ABOUT_IMAGES = re.compile(
    rb"(?i)^(train|val|labels?|metadata|_\w+)\.|\.(jpe?g|png|tiff?|bmp|webp)\b|file_?name|xmin"
)
"""A pattern for the name and the start of a table that can only be about images."""
_HEAD_ROWS = 1024
_MOST_LOOKED_AT = 8


def _recognise(location: Location) -> Iterator[Reading]:
    request = location.request
    if location.given:
        is_text = MANIFEST_NAME.search(location.name) or location.name.lower().endswith(
            _OTHER_ENDINGS
        )
        if request.format or is_text:
            paths = [file.path for file in location.given]
            opener, splits = partial(_open, request, paths), partial(_splits, request, paths)
            yield Reading("manifest", Evidence.LISTED, "of its name's ending", opener, splits)
        return
    visible = shard_lists.visible(location.files)
    tables = [name for name in visible if MANIFEST_NAME.search(name)]
    lists = [
        n for n in visible if n.lower() == "metadata.parquet" or _is_list_of_a_split(n.lower())
    ]
    names = [name for name in tables if "submission" not in name.lower()] + lists
    for folder in filter(None, map(location.find, () if names else TABLE_FOLDERS)):
        names += [
            f"{folder.name}/{n}"
            for n in shard_lists.visible(folder.files)
            if MANIFEST_NAME.search(n)
        ]
    is_wanted = request.label != () or request.media == "videos"  # whose rows may give times
    if is_wanted and (found := _with_labels(location, names)):
        yield found
    elif tables:
        names = [name for name in tables if name in names] or tables
        if not location.of_split or shard_lists.of_split(names, request.split, location.where):
            yield _reading(location, names, Evidence.TABLE, f"it holds {summarise(names)}")


FORMAT = Format(("manifest", "csv", "jsonl"), _recognise, ("trimmed",))


def _is_list_of_a_split(name: str) -> bool:
    return bool(re.fullmatch(r"[a-z]+(_list|_labels|_map)?\.txt", name) and splits_named([name]))


def _with_labels(location: Location, names: list[str]) -> Reading | None:
    """Reads the manifests that find their images, and say more of them than the folders do."""
    request, scope = location.request, location.of_split or location
    is_asked_for = bool(request.format or request.names_columns)
    if len(scope.split_folders) > 1 and not is_asked_for:
        return None
    request, candidates = _candidates(location, names)
    heads = _heads(location, request, candidates)
    if not heads:
        return None
    name, head = next(iter(heads.items()))
    scope = _seen_by(head, scope)
    if not (is_asked_for or head.has_objects or head.time_columns) and _may_be_classes(scope):
        if not (head.class_columns or _differs_from_folders(head, scope)):
            return None
        if not name.lower().startswith("metadata."):  # which Hugging Face puts before the folders
            message = (
                f"{scope.where} can be read in two ways. For the labels in {name}, pass "
                "format='manifest'; for its folders as classes, pass format='class_folders'"
            )
            return Reading("manifest", Evidence.LISTED, f"of {name}", partial(refuse, message))
    if request.split and not head.may_have_splits and not _lists_any(head, scope):
        return None
    siblings = [
        n for n in names if splits_named([name]) and splits_named([n]) - splits_named(heads)
    ]
    told = "labels" if head.has_labels else "captions" if head.has_captions else "times"
    reason = f"{name} lists its {head.request.media or 'images'} with {told}"
    return _reading(location, [*heads, *siblings], Evidence.LISTED, reason)


def _candidates(location: Location, names: list[str]) -> tuple[Request, list[str]]:
    """Returns the manifests that may list the split. The request keeps it if it chooses rows."""
    request, split = location.request, location.request.split
    if split is None:
        return request, names
    if own := shard_lists.of_split(names, split, location.where):
        return replace(request, split=None), own
    return request, [
        name
        for name in names
        if not splits_named([name]) or match_split(split, _splits_in(location, [name]))
    ]


def _heads(location: Location, request: Request, names: list[str]) -> dict[str, Manifest]:
    """Returns the first rows of each manifest that finds its images and says more about them."""
    scope, heads = location.of_split or location, {}
    for name in names[:_MOST_LOOKED_AT]:
        with suppress(IngestError):  # it is about something else
            head = Manifest(replace(request, split=None), location.join(name), _HEAD_ROWS)
            if (
                _says_more(head, scope)
                and len(head.images)
                and (not request.split or head.may_have_splits or location.of_split)
            ):
                heads[name] = head
    return heads


def _says_more(head: Manifest, scope: Location) -> bool:
    if head.request.media != scope.request.media and scope.has_many_images:
        return False  # it lists videos, and the images come first
    if head.time_columns or scope.request.label == ():
        return bool(head.time_columns)
    if head.has_labels:
        return True
    return head.has_captions and not _may_be_classes(_seen_by(head, scope))


def _seen_by(head: Manifest, scope: Location) -> Location:
    """Returns the folder with videos in the place of images, if the manifest lists videos."""
    if head.request.media == scope.request.media:
        return scope
    request = replace(scope.request, media=head.request.media)
    return Location(request, scope.path, is_split=scope.is_split)


def refuse_unread_labels(location: Location) -> None:
    """Refuses images that would open alone only because their table's label has no usual name."""
    request, scope = location.request, location.of_split or location
    is_test = split_meant(scope.name) == "test"  # whose table lists the images to predict
    if request.format or request.label is not None or is_test or scope.request.split:
        return
    tables = [name for name in shard_lists.visible(location.files) if MANIFEST_NAME.search(name)]
    names = shard_lists.of_split(tables, request.split, location.where) if request.split else []
    names = names or [n for n in tables if not (request.split and splits_named([n]))]
    for name in [name for name in names if "submission" not in name.lower()][:_MOST_LOOKED_AT]:
        try:
            head = Manifest(replace(request, split=None), location.join(name), _HEAD_ROWS)
            unread = head.other_columns if _lies_in(head, scope) else []
        except IngestError as error:
            start = location.head(location.storage.files([location.join(name)]))
            if b"://" in start or not _ABOUT_IMAGES.search(os.fsencode(name) + b" " + start):
                continue
            raise SourceError(f"{error}. For the images alone, pass label=False") from None
        if unread:
            raise SourceError(
                f"{name} lists the images of {scope.where}, with {summarise(unread, 20)}. Choose "
                "among those with label=, caption= or columns=, or for the images alone pass "
                "label=False or format='images'"
            )


def _may_be_classes(scope: Location) -> bool:
    if scope.images or scope.split_folders or scope.request.split is not None:
        return False
    filled = [*islice((n for n in scope.folders[:64] if scope.below(n).first_with_images), 2)]
    if len(filled) == 1 and scope.is_split:  # it may lack training's other classes
        trained = map(scope.above.below, match_split("train", scope.above.folders))
        return any({*filled} < {*train.folders} for train in trained)
    return len(filled) == 2


def _within(head: Manifest, scope: Location) -> list[str]:
    paths = (join(head.root.path, path) for path in head.images.to_pylist())
    return [posixpath.relpath(f"/{path}", f"/{scope.path}") for path in paths]


def _lists_any(head: Manifest, scope: Location) -> bool:
    has_splits = any(split_meant(path.partition("/")[0]) for path in Paths(head.images))
    return has_splits or _lies_in(head, scope)


def _lies_in(head: Manifest, scope: Location) -> bool:
    return any(not path.startswith("..") for path in _within(head, scope))


def _differs_from_folders(head: Manifest, scope: Location) -> bool:
    label_of: dict[str, str] = {}
    folders = (path.partition("/")[0] for path in _within(head, scope))
    rows = zip(folders, head.texts(head.chosen.labels[0]).to_pylist(), strict=True)
    return any(f != ".." and label_of.setdefault(f, label) != label for f, label in rows)


def _reading(location: Location, names: list[str], evidence: Evidence, reason: str) -> Reading:
    def splits() -> list[str]:
        found = split_columns.splits_of_files(names, partial(_splits_in, location))
        folders = location.split_folders
        return [*folders, *(split for split in found if not match_split(split, folders))]

    return Reading("manifest", evidence, reason, partial(_open_named, location, names), splits)


def _splits(request: Request, paths: list[str]) -> list[str]:
    request = replace(request, split=None)
    with suppress(IngestError):  # opening will say why
        # Its first rows show whether reading all of a train.csv can find further splits.
        if len(paths) == 1 and (
            not shard_lists.split_of(paths[0])
            or Manifest(request, paths[0], _HEAD_ROWS).may_have_splits
        ):
            return split_columns.shown(Manifest(request, paths[0]).shown_splits)
    return []


def _splits_in(location: Location, names: list[str]) -> list[str]:
    return _splits(location.request, [*map(location.join, names)])


def _open_named(location: Location, names: list[str]) -> Catalog:
    request, chosen = split_columns.chosen_files(
        location.request, names, location.where, partial(_splits_in, location)
    )
    # Manifests of splits that have no folders of their own share the images between them.
    is_whole = all(match_split(split, location.folders) for split in splits_named(names))
    is_guess = not (request.format or request.names_columns)
    catalog = _open(request, paths := [*map(location.join, chosen)], is_whole, is_guess)
    # Only tables whose names differ in the split alone have shared their classes so far.
    if catalog.classes and not request.classes and splits_named(chosen):
        alike = {*paths, *shard_lists.sibling_splits(request.storage, paths[0])}
        others = (location.join(name) for name in names if splits_named([name]))
        catalog.has_gathered_classes |= not alike.issuperset(others)
    return catalog


def _open(
    request: Request, paths: list[str], is_whole: bool = False, is_guess: bool = False
) -> Catalog:
    if len(paths) > 1:
        names = summarise([posixpath.basename(path) for path in paths])
        raise SourceError(f"there are several manifests, {names}; open one of them")
    manifest = Manifest(request, paths[0])
    if manifest.has_objects:
        return open_boxes(manifest, is_whole, is_guess)
    if manifest.class_columns:
        return open_class_columns(manifest, is_whole, is_guess)
    return manifest.open(is_whole, is_guess)
