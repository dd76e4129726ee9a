"""`<class>/<file>` folders, and folders of unlabelled images."""

import os
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ingest.errors import ConfigError, SourceError
from ingest.sources.files import FileSource
from ingest.sources.splits import find_split, is_split_name, summarise
from ingest.sources.walking import IMAGE_EXTENSIONS, Walker


def open_folder(
    location: str, *, split: str | None, labelled: bool | None, classes: Sequence[str] | None
) -> FileSource:
    """With `labelled=None`, the place of the images decides whether folders are classes."""
    root = os.path.abspath(location)
    if split is not None:
        root = os.path.join(root, find_split(split, Walker().scan(root)[0], root))
    walker = Walker()
    folders, loose = walker.scan(root)
    if labelled is None and classes is None and split is None:
        _refuse_root_of_splits(root, folders)
    listings = {
        name: pa.array(walker.images_below(root, name), pa.large_binary()) for name in folders
    }
    filled = [name for name in folders if len(listings[name])]
    if labelled is None:
        if loose and filled:
            raise SourceError(
                f"{root} has images both in folders ({summarise(filled)}) and beside them "
                f"({summarise(loose, 3)}). Pass format='class_folders' to leave out those "
                "beside them, or format='images' to take all without labels"
            )
        labelled = bool(filled)
    if not filled and (labelled or not loose):
        raise SourceError(
            f"{root} holds no images{' in class folders' if labelled else ''} "
            f"({walker.ignored.total()} other entries were ignored). "
            f"Images end in {' '.join(sorted(IMAGE_EXTENSIONS))}"
        )
    if not labelled:
        beside = pa.array(map(os.fsencode, loose), pa.large_binary())
        paths = pa.concat_arrays([beside, *listings.values()]).sort()
        return FileSource(
            root, paths, None, None if classes is None else [*classes], walker.ignored
        )

    if loose:
        walker.ignored["outside the class folders"] += len(loose)
    names = _shared_classes(root, folders, split is not None) if classes is None else [*classes]
    label_of = {name: label for label, name in enumerate(names)}
    if unknown := [name for name in filled if name not in label_of]:
        raise ConfigError(
            f"{root} has class folders that classes= does not name: {summarise(unknown)}. "
            "Name them all, and use .select() to keep only some samples"
        )
    counts = [len(listings[name]) for name in filled]
    labels = np.repeat(np.array([label_of[name] for name in filled], np.int32), counts)
    paths = pa.concat_arrays([listings[name] for name in filled])
    return FileSource(root, paths, labels, names, walker.ignored)


def _refuse_root_of_splits(root: str, folders: list[str]) -> None:
    splits = [name for name in folders if is_split_name(name)]
    # One such name among others is a class: COCO and Pascal VOC have "train".
    if len(splits) > 1 or (splits and splits == folders):
        raise SourceError(
            f"{root} holds the splits {summarise(splits)}; choose one with split=. "
            "If they really are classes, pass format='class_folders'"
        )


def _shared_classes(root: str, own: list[str], opened_as_split: bool) -> list[str]:
    """One class map for all sibling splits, so that a class missing from one shifts no label."""
    parent, name = os.path.split(root)
    if not opened_as_split and not is_split_name(name):
        return own
    try:
        siblings = [entry for entry in os.listdir(parent) if not entry.startswith(".")]
    except OSError as error:
        raise SourceError(
            f"cannot list {parent} for the classes of the other splits: {error.strerror}. "
            "Pass classes= instead"
        ) from None
    usual = [sibling for sibling in siblings if is_split_name(sibling)]
    shared: set[str] = set()
    for sibling in usual or siblings:
        if os.path.isdir(path := os.path.join(parent, sibling)):
            folders = Walker().scan(path)[0]
            if usual or not set(own).isdisjoint(folders):
                shared.update(folders)
    # A split of another name comes last, since the usual ones do not look at it.
    return sorted(shared, key=os.fsencode) + [folder for folder in own if folder not in shared]
