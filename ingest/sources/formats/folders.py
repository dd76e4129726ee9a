"""`<class>/<file>` folders, and folders of unlabelled images."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from ingest.errors import ConfigError, SourceError
from ingest.sources.files import FileCatalog
from ingest.sources.labels import Labels
from ingest.sources.places import Place
from ingest.sources.readings import Evidence, Format, Reading
from ingest.sources.request import Request
from ingest.sources.splits import find_split, is_split_name, summarise
from ingest.sources.walking import IMAGE_EXTENSIONS, PATH, Walker, is_hidden
from ingest.storage import Storage
from ingest.storage.cache import key_of

# With fewer, threads list them sooner than Ray could start.
_MANY_FOLDERS = 4096


def _recognise(place: Place) -> Iterator[Reading]:
    request = place.request
    if place.given or place.of_split or (place.is_wrapped and not place.split_folders):
        return
    evidence = Evidence.IMAGES if place.has_many_images else Evidence.FEW_IMAGES
    if request.split or request.names_columns or not place.first_with_images:
        evidence = Evidence.NONE
    format = request.format or ("images" if place.images else "class_folders")
    reason = "its images lie in folders" if format == "class_folders" else "it holds images"
    labelled = format == "class_folders" if request.format else None
    opener = partial(open_folder, request, place.path, labelled, place.is_split)
    yield Reading(format, evidence, reason, opener, place.split_folders.copy)


FORMAT = Format(("class_folders", "images"), _recognise)


def open_folder(request: Request, root: str, labelled: bool | None, is_split: bool) -> FileCatalog:
    """With `labelled=None`, the place of the images decides whether folders are classes."""
    storage, split, classes = request.storage, request.split, request.classes
    if request.names_columns:
        raise ConfigError(
            "image folders have no columns, so image=, label= and columns= do not fit"
        )
    if split is not None:
        find_split(split, Walker(storage).scan(root)[0], storage.uri(root))
    walker, where = Walker(storage), storage.uri(root)
    folders, loose = walker.scan(root)
    if labelled is None and classes is None and not is_split:
        _refuse_root_of_splits(where, folders)
    below, counts, ignored = _list_folders(request, root, folders)
    ignored.update(walker.ignored)
    filled = [name for name in folders if counts[name]]
    if request.label == ():
        labelled = False
    if labelled is None:
        if loose and filled:
            raise SourceError(
                f"{where} has images both in folders ({summarise(filled)}) and beside them "
                f"({summarise(loose, 3)}). Pass format='class_folders' to leave out those "
                "beside them, or format='images' to take all without labels"
            )
        labelled = bool(filled)
    if not filled and (labelled or not loose):
        raise SourceError(
            f"{where} holds no images{' in class folders' if labelled else ''} "
            f"({ignored.total()} other entries were ignored). "
            f"Images end in {' '.join(sorted(IMAGE_EXTENSIONS))}"
        )
    if not labelled:
        images = pa.concat_tables([walker.table(loose), below]).sort_by(PATH)
        return FileCatalog(request, root, images, Labels(None, classes), ignored=ignored)

    if loose:
        ignored["outside the class folders"] += len(loose)
    if classes is None:
        classes = _shared_classes(storage, root, folders, is_split)
    label_of = {name: label for label, name in enumerate(classes)}
    if unknown := [name for name in filled if name not in label_of]:
        raise ConfigError(
            f"{where} has class folders that classes= does not name: {summarise(unknown)}. "
            "Name them all, and use .select() to keep only some samples"
        )
    labels = np.array([label_of[n] for n in filled], np.int32).repeat([counts[n] for n in filled])
    return FileCatalog(request, root, below, Labels(labels, classes), ignored=ignored)


def _list_folders(
    request: Request, root: str, folders: list[str]
) -> tuple[pa.Table, dict[str, int], Counter[str]]:
    """The images below them, folder after folder; how many each has; and what was ignored."""
    storage = request.storage

    def list_one(folder: str) -> pa.Table:
        walker = Walker(storage)
        images = walker.images_below(root, folder)
        return images.replace_schema_metadata({"ignored": json.dumps(walker.ignored)})

    def list_all() -> pa.Table:
        large = not storage.is_local and len(folders) > _MANY_FOLDERS
        tables = request.workshop.spread(list_one, folders, title="listing", large=large)
        ignored: Counter[str] = Counter()
        for table in tables:
            ignored.update(json.loads(table.schema.metadata[b"ignored"]))
        summary = json.dumps([[len(table) for table in tables], ignored])
        whole = pa.concat_tables([Walker(storage).table({}), *tables]).combine_chunks()
        return whole.replace_schema_metadata({"summary": summary})

    table = request.workshop.shared(key_of("listing", storage.origin, root, folders), list_all)
    counts, ignored = json.loads(table.schema.metadata[b"summary"])
    return table, dict(zip(folders, counts, strict=True)), Counter(ignored)


def _refuse_root_of_splits(root: str, folders: list[str]) -> None:
    splits = [name for name in folders if is_split_name(name)]
    # One such name among others is a class: COCO and Pascal VOC have "train".
    if len(splits) > 1 or (splits and splits == folders):
        raise SourceError(
            f"{root} holds the splits {summarise(splits)}; choose one with split=. "
            "If they really are classes, pass format='class_folders'"
        )


def _shared_classes(
    storage: Storage, root: str, own: list[str], opened_as_split: bool
) -> list[str]:
    """One class map for all sibling splits, so that a class missing from one shifts no label."""
    parent, name = os.path.split(root)
    if not opened_as_split and not is_split_name(name):
        return own
    try:
        listing = storage.list(parent)
    except SourceError as error:
        raise SourceError(
            f"{error}, so the classes of the other splits are unknown. Pass classes= instead"
        ) from None
    usual = [entry for entry in (*listing.folders, *listing.files) if is_split_name(entry)]
    shared: set[str] = set()
    for sibling in usual or listing.folders:
        if sibling in listing.folders and not is_hidden(sibling):
            folders = Walker(storage).scan(os.path.join(parent, sibling))[0]
            if usual or not set(own).isdisjoint(folders):
                shared.update(folders)
    # A split of another name comes last, since the usual ones do not look at it.
    return sorted(shared, key=os.fsencode) + [folder for folder in own if folder not in shared]
