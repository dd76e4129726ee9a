"""A manifest's rows as samples: their files, labels, columns and splits."""

import copy
import json
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import starmap

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actors import blocks
from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery import split_columns
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.shard_lists import split_of
from ingest.sources.discovery.walk import PATH, Paths, path_column
from ingest.sources.formats.manifest import box_columns, json_rows, segments
from ingest.sources.formats.manifest.file_paths import is_file, resolved, stem_key
from ingest.sources.formats.manifest.label_columns import LabelColumns
from ingest.sources.formats.manifest.sheets import (
    ID_NAMES,
    VIDEO_IDS,
    Column,
    Sheet,
    SheetWriter,
    text_of,
)
from ingest.sources.formats.manifest.text_rows import read_cells
from ingest.sources.formats.tables import table_files
from ingest.sources.labels import captions, columns, sizes
from ingest.sources.labels.classes import Labels
from ingest.sources.readers.files import FileCatalog, join
from ingest.sources.request import Request
from ingest.sources.split_names import is_split_name, split_meant, summarise
from ingest.sources.wrappers.captioned import without_gaps
from ingest.sources.wrappers.selection import Selection
from ingest.storage import reading
from ingest.storage.documents import described_by, mark_used, open_text
from ingest.storage.locations import is_uri, path_in

_NO_LABELS = (*ID_NAMES, *split_columns.SPLIT_NAMES, "width", "height", "index", "unnamed:_0")
_NO_LABELS += ("is_cc",)  # which gives the licence in Kinetics
_NO_SPLITS = *ID_NAMES, *columns.CAPTION_NAMES
_ROBOFLOWS_CLASSES = "_classes.csv"
"""A table whose columns are classes, whatever they are called."""


class Manifest:
    def __init__(self, request: Request, path: str, most_rows: int | None = None) -> None:
        self.request = request
        self.path = path
        self.where = request.storage.uri(path)
        self.root = Location(request, request.root or posixpath.dirname(path))
        self._sheet = self._read(path, most_rows)
        if not len(self):
            raise SourceError(f"{self.where} lists no images")
        self.ignored = {"lines above the header": n} if (n := self._sheet.title_lines) else {}
        if videos := self._video_columns():
            self.request = request = replace(request, media="videos")
            self.root = Location(request, self.root.path)
            self._sheet = self._sheet._replace(paths=videos)

    def __len__(self) -> int:
        return len(self._sheet.lines)

    def _read(self, path: str, most_rows: int | None = None) -> Sheet:
        request, storage = self.request, self.request.storage
        new = partial(SheetWriter, request, storage.uri(path), most_rows)
        if path.lower().endswith(".parquet"):
            mark_used([path])
            with reading(storage.uri(path)):
                return _read_parquet(request, path, new())
        with open_text(storage, path, request.encoding) as text:
            head = text.read(1 << 16)
            text.seek(0)
            if json_rows.START.match(head):
                return json_rows.read_objects(text, new())
            if not head.strip():
                raise SourceError(f"{storage.uri(path)} is empty")
            if path.lower().endswith((".jsonl", ".ndjson")) and "\n{" in head:
                raise SourceError(f"{storage.uri(path)}, line 1: not one JSON object")
            return read_cells(text, new, request.image, partial(is_file, self.root))

    def _video_columns(self) -> list[str]:
        """Returns the columns that name videos, if those are the samples.

        Beside images, they say only where those were taken from.
        """
        request, sheet = self.request, self._sheet
        named = columns.match((*columns.VIDEO_NAMES, *VIDEO_IDS), sheet.names)
        videos = [*sheet.videos] or [*filter(None, [named])]
        if request.media:
            return videos if request.media == "videos" else []
        if request.image:
            return videos if columns.match([request.image], videos) else []
        usual = columns.match((*columns.IMAGE_NAMES, *ID_NAMES), sheet.names)
        has_images = sheet.paths or (usual and usual not in videos and not sheet.videos)
        return [] if has_images else videos

    @cached_property
    def time_columns(self) -> tuple[str, ...]:
        """The columns with the start and the end of each row's part of a video, if any."""
        names = [n for n in self.names if not columns.match([n], self.request.label or ())]
        return segments.time_columns(names) if self.request.media == "videos" else ()

    @cached_property
    def _segments(self) -> segments.Segments:
        videos = str(self.chosen.image)
        return segments.Segments(
            self.root, self._sheet, videos, self.time_columns, self._splits_meant
        )

    @cached_property
    def chosen(self) -> columns.ChosenColumns:
        names, paths = self._sheet.names, self._sheet.paths
        # Images need no ending, if their column has a usual name.
        numbers = box_columns.coordinates(names)[0]  # of which one may be called x
        rest = [name for name in names if name not in numbers]
        named = columns.match((*columns.IMAGE_NAMES, *ID_NAMES), rest)
        if named and all(columns.match(columns.LABEL_NAMES, [name]) for name in paths):
            paths = [*dict.fromkeys([*paths, named])]
        chosen = columns.choose(self.request, self.where, dict.fromkeys(names), paths)
        if chosen.image is None:
            raise SourceError(columns.no_image(self.where, names))
        return chosen

    @property
    def has_maps(self) -> bool:
        return len(self.chosen.labels) == 1 and self.chosen.labels[0] in self._sheet.paths

    @property
    def has_labels(self) -> bool:
        named = columns.match(self.request.label or columns.LABEL_NAMES, self._sheet.names)
        return bool(named or self.has_objects or self.class_columns)

    @cached_property
    def _caption_name(self) -> str | None:
        sheet = self._sheet
        texts = [n for n in sheet.columns if n not in sheet.flags or n == self.request.caption]
        # With caption=False the column is still no label that is left unread.
        request = replace(self.request, caption=self.request.caption or None)
        name = columns.caption_among(request, texts, self.chosen)
        return name if name and self._captions_in(name) is not None else None

    @property
    def has_captions(self) -> bool:
        return self._caption_name is not None

    @property
    def captions(self) -> pa.Array:
        """Each row's text, or each row's list of texts."""
        return self._captions_in(str(self._caption_name))

    def _captions_in(self, name: str) -> pa.Array | None:
        """Returns a column's captions, or None if it holds no text and captions are not needed."""
        request = self.request
        is_all_there_is = request.caption is None and request.label is None
        try:
            return captions.from_cells(self._sheet.columns[name])
        except ValueError as error:
            if request.caption or (is_all_there_is and not self.chosen.labels):
                message = f"{self.where}: {name!r} holds no captions: {error}"
                raise SourceError(f"{message}. For the images alone, pass label=False") from None
            return None

    @property
    def has_objects(self) -> bool:
        """Whether it has a row for each box, or Hugging Face's column of objects."""
        is_asked = not (self.request.label or self.request.columns) or self.request.box_format
        return bool(is_asked and box_columns.has_boxes(self._sheet.names, self.request.box_format))

    @property
    def class_columns(self) -> list[str]:
        """The columns that each mark one class with 0 or 1, if the table has no other label."""
        if self.request.label is not None or self.names[0] == "0":
            return []
        if posixpath.basename(self.path).lower() == _ROBOFLOWS_CLASSES:
            names = [name for name in self.other_columns if name not in self.request.columns]
        elif self.chosen.labels in ((), ("mask",)) and len(self._unread_columns) > 1:
            names = self._unread_columns
        else:
            return []
        return names if {*names} <= {*self._sheet.flags} else []

    @property
    def _unread_columns(self) -> list[str]:
        read = {*self.chosen.columns.values(), self._caption_name or "", *self.time_columns}
        if self.splits:
            read.update(self._split_candidates[:1])
        return [
            n for n in self.other_columns if n not in read and columns.plain(n) not in _NO_LABELS
        ]

    @property
    def names(self) -> Sequence[str]:
        return self._sheet.names

    def with_columns(self, names: Sequence[str], label: str | None = None) -> "Manifest":
        """Returns the manifest with these columns read too, and with this column as its label."""
        other = copy.copy(self)
        chosen = self.chosen._replace(labels=(label,) if label else ())
        other.request = replace(self.request, label=(*chosen.labels, *names))
        other._sheet, other.chosen = other._read(self.path), chosen
        other.request = replace(self.request, label=chosen.labels)
        return other

    def values(self, name: str) -> Column:
        """Returns a column's cells as the file has them."""
        return self._sheet.columns[name]

    @property
    def other_columns(self) -> list[str]:
        return [name for name in self._sheet.names if name != self.chosen.image]

    @property
    def may_have_splits(self) -> bool:
        """Whether the first rows suggest splits. They may all be of one split."""
        cells = (self.texts(name).unique().to_pylist() for name in self._split_candidates)
        return bool(self.splits) or any(is_split_name(cell) for some in cells for cell in some)

    @property
    def _split_candidates(self) -> list[str]:
        """The columns that could hold the splits, the likeliest first."""
        kept = self._sheet.columns
        labels = [columns.match([n], kept) for n in self.request.label or columns.LABEL_NAMES]
        others = [name for name in kept if name not in (*self._sheet.paths, *labels)]
        others = [name for name in others if not columns.match([name], _NO_SPLITS)]
        texts = [name for name in others if not isinstance(kept[name], list)]
        return [*dict.fromkeys([*split_columns.columns_among(others), *texts])]

    @cached_property
    def splits(self) -> list[str]:
        """Each row's split. It is empty if no column gives them."""
        found = (split_columns.splits_in(name, self.texts(name)) for name in self._split_candidates)
        return next(filter(None, found), [])

    @cached_property
    def shown_splits(self) -> list[str]:
        """Each row's split, from a column, or else from the folders that the images lie in."""
        if self.splits or split_of(self.path):  # a train.csv may draw on any folders
            return self.splits
        splits = split_columns.splits_of_paths(self._all_images)
        return splits if len(split_columns.shown(splits)) > 1 else []

    @cached_property
    def _all_images(self) -> pa.Array:
        if self._segments.has_youtube_ids:
            return self._segments.paths
        return self._found(np.arange(len(self)))

    @cached_property
    def rows(self) -> np.ndarray:
        if self.request.split is None:
            splits = self.shown_splits
        else:
            splits = self.splits or split_columns.splits_of_paths(self._all_images)
        rows, ignored = split_columns.chosen_rows(self.request, splits, self.where, self.name_row)
        self.ignored |= ignored
        rows = np.arange(len(self)) if rows is None else rows
        if self._segments.has_youtube_ids:
            rows, ignored = self._segments.without_missing(rows)
            self.ignored |= ignored
        return rows

    @cached_property
    def images(self) -> pa.Array:
        """The images of all rows.

        Only those of the split that was asked for are sure to be found.
        """
        is_whole = self.request.split is None or len(self.rows) == len(self)
        is_whole = is_whole or self._segments.has_youtube_ids
        return self._all_images if is_whole else self._found(self.rows)

    def texts(self, name: str) -> pa.Array:
        return self._sheet.texts(name)

    def open(
        self, is_whole: bool = False, is_guess: bool = False, labels: Labels | None = None
    ) -> Catalog:
        """Opens the samples.

        `is_whole` says that the manifest should list all images in the folders that it uses.
        `is_guess` says that the user named only a folder, so that training may come from class
        folders. `labels` stand in for a column of labels.
        """
        request = self.request
        rows = self.rows
        labels = labels or Labels(None, self.request.classes)
        names, part, images = self.chosen.labels, self, self.images
        if len(rows) < len(self) and any(self._blanks(name) for name in names):
            # Another split, or this one, has no labels.
            part = self._only(rows)
            images = images.take(rows)
            rows = np.arange(len(rows))
        self._refuse_unread_columns()
        maps = None
        if self.has_maps and part._blanks(names[0]) < len(part):
            maps = pa.table({PATH: part._found(rows, names[0])})
        elif names and not self.has_maps:
            labels = self._labels(part, is_guess)
        if is_whole:
            self.account_for_unlisted(is_guess)
        if request.media == "videos" and len(rows):
            # Videos of other rows may be missing, so those rows name one that is there.
            images = split_columns.with_stand_ins(images, rows)
        passed = {key: part._column(name) for key, name in self.chosen.columns.items()}
        is_wanted = request.caption is not False and self.has_captions
        has = captions.present(part.captions)[rows] if is_wanted else None
        is_labelled = labels.values is not None or maps is not None
        if has is not None and captions.are_read(request, self.where, has, is_labelled):
            passed[columns.CAPTION] = captions.column_of(part.captions)
        else:
            has = None
        catalog: Catalog = FileCatalog(
            request,
            self.root.path,
            pa.table({PATH: images}),
            labels,
            maps=maps,
            columns=passed,
            ignored=self.ignored,
        )
        if sides := sizes.size_columns(self.names):
            again = replace(request, columns=(*sides,), on_unpaired=None)
            listed = slice(None) if part is self else self.rows
            catalog.read_sizes = partial(_stated_sizes, again, self.path, listed)
        catalog = catalog if len(rows) == len(catalog) else Selection(catalog, rows)
        catalog.segments = self._segments.within(catalog, self.rows)
        return catalog if has is None else without_gaps(request, self.where, catalog, has)

    def account_for_unlisted(self, is_guess: bool) -> None:
        """Refuses images that no row lists, unless the user named the manifest or its columns."""
        request = self.request if is_guess else replace(self.request, allow_incomplete=True)
        listed = {*Paths(self.images)}
        own = listed if len(self.rows) == len(self) else Paths(self.images.take(self.rows))
        found = (
            way + name
            for way in {path[: path.rfind("/") + 1] for path in own}
            for name in Location(request, join(self.root.path, way)).images
        )
        unlisted = [path for path in found if path not in listed]
        if unlisted:  # they may be label maps, or belong to rows of other splits
            cells = (self.texts(name) for name in self._sheet.paths if name != self.chosen.image)
            stems = {stem_key(path) for column in (self.images, *cells) for path in Paths(column)}
            unlisted = [path for path in unlisted if stem_key(path) not in stems]
        self.ignored |= request.leave_out(
            self.root.where,
            f"{request.media or 'images'} that {posixpath.basename(self.path)} does not list",
            [request.storage.uri(join(self.root.path, path)) for path in unlisted],
            lack=f"no row in {self.where}",
            remedy=f"open {self.where} itself, or ",
        )

    def _refuse_unread_columns(self) -> None:
        """Refuses a table with a row for each shape, or with a label that has no usual name.

        The second passes if its images are to be predicted.
        """
        request, unread = self.request, self._unread_columns
        if request.label is not None or request.columns or not unread:
            return
        is_test = split_meant(request.split or split_of(self.path)) == "test"
        if not (self.chosen.labels or self.has_captions or is_test):
            raise SourceError(
                f"{self.where} has no label of a usual name, but {summarise(unread, 20)}. Choose "
                "among those with label=, caption= or columns=, or for the images alone pass "
                "label=False"
            )
        shapes = [name for name in unread if box_columns.SHAPE.search(name)]
        if shapes and self.chosen.labels and len(self.images.unique()) < len(self):
            raise SourceError(
                f"{self.where} has a row for each shape, and {summarise(shapes, 4)} cannot be read "
                "as boxes. Call a box's columns xmin, ymin, xmax and ymax, or for one class in "
                f"each row pass label={self.chosen.labels[0]!r}"
            )

    def labels_of(self, rows: np.ndarray) -> Labels:
        return self._labels(self._only(rows), is_guess=False)

    def _blanks(self, name: str) -> int:
        return int(pc.equal(self.texts(name), "").true_count)

    def _only(self, rows: np.ndarray) -> "Manifest":
        part = copy.copy(self)
        part._sheet = self._sheet.only(rows)
        part.splits = self.splits and [self.splits[row] for row in rows]
        return part

    def name_row(self, row: int) -> str:
        return self._sheet.name_row(row)

    def _found(self, rows: np.ndarray, column: str | None = None) -> pa.Array:
        name = column or str(self.chosen.image)
        if isinstance(cells := self._sheet.columns[name], list):
            with described_by(self.where, "a list of paths"):
                paths = path_column(map(text_of, cells))
        else:
            paths = self.texts(name).view(pa.large_binary())
        is_blank = pc.or_(pc.equal(pc.binary_length(paths), 0), pc.match_substring(paths, "\0"))
        if (row := pc.index(is_blank, True).as_py()) >= 0:
            raise SourceError(f"{self.name_row(row)}: {name!r} holds no path")
        if pc.match_substring(paths, "://").true_count:
            paths = path_column(starmap(self._without_scheme, enumerate(Paths(paths))))
        may_lack = self.has_objects and box_columns.OBJECTS not in self.names  # as in COCO
        return resolved(self.root, paths, rows, self._splits_meant(), self.name_row, may_lack)

    def _splits_meant(self) -> list[str]:
        own = split_meant(split_of(self.path) or self.request.split or "") or ""
        meant = {split: split_meant(split) or "" for split in {*self.splits}}
        return [*map(meant.__getitem__, self.splits)] or [own] * len(self)

    def _without_scheme(self, row: int, path: str) -> str:
        storage = self.request.storage
        if not is_uri(path):
            return path
        if not path.startswith(storage.scheme or "file://"):
            raise SourceError(
                f"{self.name_row(row)}: {path} must lie in the manifest's own storage"
            )
        return posixpath.relpath(f"/{path_in(storage, path)}", f"/{self.root.path}")

    def _labels(self, part: "Manifest", is_guess: bool) -> Labels:
        found = LabelColumns(self.request, self.path, self._sheet, self.chosen.labels, self._read)
        return found.labels(part._sheet, is_guess)

    def _column(self, name: str) -> pa.Array:
        if not isinstance(values := self._sheet.columns[name], list):
            return values
        if (kinds := {*map(type, values)}) <= {int, float} or kinds == {bool}:
            with suppress(pa.ArrowException, OverflowError):
                return pa.array(values)
        return blocks.column_of([json.dumps(value, default=str) for value in values], blocks.JSON)


def _stated_sizes(request: Request, path: str, rows: np.ndarray | slice) -> np.ndarray | None:
    """Reads the manifest again, for the two columns that the request names."""
    found = sizes.sizes_in(*map(Manifest(request, path).texts, request.columns))
    return None if found is None else found[rows]


def _read_parquet(request: Request, path: str, writer: SheetWriter) -> Sheet:
    storage, parquet = request.storage, table_files.ParquetFormat()
    file = storage.file(path)
    names = parquet.schema(storage, file).names
    _, table = parquet.scan(storage, file, names, names)
    table = table.slice(0, writer.most_rows)
    table = table.select([n for n in names if writer.keeps(n, table[n][:20].to_pylist())])
    start = 1
    for batch in table.to_batches(1 << 14):
        writer.add(range(start, start := start + len(batch)), batch.to_pydict())
    return writer.finish()
