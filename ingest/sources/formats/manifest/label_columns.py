"""A manifest's labels, and the classes that it shares with the dataset's other splits."""

import logging
import posixpath
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from ingest.errors import SourceError
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.shard_lists import sibling_splits, split_of
from ingest.sources.formats.folders import folders
from ingest.sources.formats.manifest.sheets import Sheet
from ingest.sources.labels import columns
from ingest.sources.labels.cells import report_numbers_as_names, typed
from ingest.sources.labels.classes import (
    Labels,
    check_gathered,
    make_labels,
    names_in,
    shared_names,
)
from ingest.sources.request import Request
from ingest.sources.split_names import split_meant

_log = logging.getLogger("ingest")


@dataclass(frozen=True)
class LabelColumns:
    request: Request
    path: str
    sheet: Sheet
    names: tuple[str, ...]
    read: Callable[[str], Sheet]
    """Reads the manifest of another split."""

    def labels(self, part: Sheet, is_guess: bool) -> Labels:
        """Reads the labels of some rows, with the classes of all rows."""
        request, names, sheet = self.request, self.names, self.sheet
        values = {name: self._typed(sheet, name, request.classes) for name in names}
        classes = request.classes
        if not classes and len(names) == 1:
            classes = self._classes_of_folders(names[0], is_guess)
            classes = classes or self._shared_classes(names[0], values[names[0]])
        if part is not sheet or (classes and pa.types.is_integer(values[names[0]].type)):
            values = {name: self._typed(part, name, classes) for name in names}
        labels = make_labels(values, classes, part.name_row, tags=request.tags)
        if labels.classes and not request.classes and labels.values is not None:
            check_gathered(sheet.where, labels.classes if labels.values.ndim == 1 else ())
        if labels.values is None and part is sheet:
            _log.warning("%s: %r is empty, so there are no labels", sheet.where, names[0])
        return labels

    def _classes_of_folders(self, name: str, is_guess: bool) -> list[str] | None:
        """Returns the class folders of the training split, if these labels name them."""
        request, own = self.request, split_meant(split_of(self.path))
        if own not in ("val", "test") or request.tags:
            return None
        siblings = sibling_splits(request.storage, self.path)
        if not is_guess and any(split_meant(split_of(path)) == "train" for path in siblings):
            return None
        here = Location(replace(request, split="train"), posixpath.dirname(self.path))
        with suppress(SourceError):
            train = (here.above if split_meant(here.name) else here).of_split
            if train and not train.images and _spellings(self.sheet, name) <= {*train.folders}:
                return folders.shared_classes(request, train.path, train.folders, is_split=True)
        return None

    def _shared_classes(self, name: str, column: pa.Array) -> list[str] | None:
        """Returns the classes of all splits' manifests. If one has names, numbers are names too."""
        request, sheet = self.request, self.sheet
        are_ids = bool(sheet.separator) and pa.types.is_integer(column.type)
        if (names := names_in(column, request.tags)) is None and not are_ids:
            return None
        siblings = sibling_splits(request.storage, self.path)
        if not (names or siblings):
            return None
        by_split = {split_of(self.path): names or _spellings(sheet, name)}
        has_names = bool(names)
        for path in siblings:
            # A test's labels are often a stand-in.
            if are_ids and split_meant(split_of(path)) == "test":
                continue
            passed_over = (SourceError,) if are_ids else ()
            with suppress(*passed_over):
                other = self.read(path)
                if match := columns.match([name], other.columns):
                    names = names_in(self._typed(other, match, None), request.tags)
                    by_split[split_of(path)] = names or _spellings(other, match)
                    has_names = has_names or bool(names)
        by_split = {split: own - {""} for split, own in by_split.items()}
        return shared_names(sheet.where, by_split, bool(request.tags)) if has_names else None

    def _typed(self, sheet: Sheet, name: str, classes: list[str] | None) -> pa.Array:
        values = sheet.columns[name]
        request = replace(self.request, classes=classes)
        if sheet.separator:
            return typed(name, sheet.texts(name), request, sheet.name_row, sheet.separator)
        if not isinstance(values, list):
            names = sheet.texts(name)
            if not (classes or request.tags):
                report_numbers_as_names(sheet.where, name, _spellings(sheet, name))
            return pc.if_else(pc.equal(names, ""), None, names)
        kinds = {*map(type, values)}
        are_whole = float in kinds and kinds <= {int, float} and len(self.names) == 1
        if str in kinds or (are_whole and not any(value % 1 > 0 for value in values)):
            return typed(name, sheet.texts(name), request, sheet.name_row)
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise SourceError(f"{sheet.where}: {name!r} is no label: {error}") from None


def _spellings(sheet: Sheet, name: str) -> set[str]:
    return {*sheet.texts(name).unique().to_pylist()}
