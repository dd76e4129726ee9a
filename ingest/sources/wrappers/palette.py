"""`open(palette=…, label_orientation=…)`: rewrites label maps as plain indices while reading."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import ImageColor

from actors import blocks
from actors.blocks.failures import BadSample, RowFailure
from actors.codecs import Raster, open_picture
from actors.codecs.exif import inverse, turn_upright
from actors.codecs.label_maps import LOSSY_FORMATS, Palette, encode_label_map, indices_of
from actors.kinds.schema import IMAGE, LABEL
from actors.operations import Draw
from ingest import arguments
from ingest.errors import ConfigError, SourceError
from ingest.sources.catalog import Catalog, Reader
from ingest.sources.wrappers.selection import Selection
from ingest.storage.cache import key_of

_MOST_INDEX = 0xFFFF
_GLANCES, _MOST_PIXELS_AT_A_GLANCE = 4, 1 << 24


@dataclass(frozen=True)
class Recoding:
    """Recodes an encoded block's label maps, so that all later steps see ordinary ones."""

    palette: Palette | None = None
    orientation: str | None = None
    renumbering: tuple[int, ...] = ()
    """New values for the first indices. Higher ones stay, but must not be among `classes`."""
    classes: int = 0

    def __call__(self, block: pa.Table) -> pa.Table:
        images, maps = (blocks.cells_of(block, name) for name in (IMAGE, LABEL))
        failures = block[blocks.FAILURE].to_pylist()
        files: list[bytes | None] = [None] * len(block)
        for row in (row for row, failure in enumerate(failures) if not failure):
            try:
                files[row] = self._recoded(images(row), maps(row))
            except RowFailure as failure:
                failures[row] = blocks.describe(failure)
        changed = {
            LABEL: blocks.column_of(files, pa.large_binary()),
            blocks.FAILURE: blocks.failure_column(failures),
        }
        return pa.table({name: changed.get(name, block[name]) for name in block.column_names})

    def _recoded(self, image: Any, label: Any) -> bytes:
        turn = open_picture(image.value, exif=True).exif_orientation if self.orientation else 1
        if turn == 1 and not (self.palette or self.classes):
            return bytes(label.value)
        try:
            file = Raster(label.value, exif=True)
            indices = self._renumbered(indices_of(file, self.palette))
        except BadSample as failure:
            name = f"its label map {label.notes or ''}".strip()
            raise BadSample(f"{name}: {failure}") from None
        # The map is stored as the image is, with the same orientation, so `exif=False` fits too.
        own = file.exif_orientation
        if own != 1 or self.orientation == "upright":
            turn = turn if own == 1 else own
            indices = turn_upright(indices, inverse(turn))
        return encode_label_map(indices, turn)

    def _renumbered(self, indices: np.ndarray) -> np.ndarray:
        if indices.min() < 0 or (most := int(indices.max())) > _MOST_INDEX:
            raise BadSample(f"its values must lie between 0 and {_MOST_INDEX:,}")
        own = len(self.renumbering)
        if most >= own and (taken := indices[(indices >= own) & (indices < self.classes)]).size:
            raise BadSample(
                f"it holds {taken[0]}, which its source's classes= do not name, "
                "and which is another source's class in the mix"
            )
        table = np.array([*self.renumbering, *range(own, most + 1)])
        table = table.astype(np.min_scalar_type(table.max()))
        return table[indices] if own else indices.astype(table.dtype, copy=False)


@dataclass(frozen=True)
class _Reader:
    read: Reader
    recoding: Recoding

    def __call__(self, ticket: pa.Table) -> pa.Table:
        return self.recoding(self.read(ticket))


class Recoded(Selection):
    def __init__(self, parent: Catalog, recoding: Recoding) -> None:
        if not parent.schema.has_label_maps:
            raise ConfigError("palette= and label_orientation= need a source with label maps")
        super().__init__(parent, np.arange(len(parent)))
        self._recoding = recoding
        self.order, self.fingerprint = parent.order, parent.fingerprint

    def reader(self) -> Reader:
        return _Reader(self._parent.reader(), self._recoding)

    def reader_for(self, draw: Draw) -> Reader:
        return _Reader(self._parent.reader_for(draw), self._recoding)

    def version(self) -> str:
        return key_of(self._parent.version(), repr(self._recoding))

    def without_images(self) -> Catalog:
        if self._recoding.orientation:
            return self
        return Recoded(self._parent.without_images(), self._recoding)


def recoding_from(palette: Any, orientation: Any) -> Recoding | None:
    arguments.choice("label_orientation", orientation, (None, "stored", "upright"))
    if palette is None:
        return orientation and Recoding(None, orientation)
    try:
        pairs = (
            palette.items() if isinstance(palette, Mapping) else map(reversed, enumerate(palette))
        )
        entries = [(_entry(value), index) for value, index in pairs]
    except (TypeError, ValueError):
        entries = []
    are_indices = all(isinstance(i, Integral) and 0 <= int(i) <= _MOST_INDEX for _, i in entries)
    if isinstance(palette, set) or not are_indices or len({len(v) for v, _ in entries}) != 1:
        raise ConfigError(
            "palette must give each class's value, as in [0, 255], or its colour, as in "
            f"[(0, 0, 0), '#804080'], or be a dict from those to indices; not {palette!r:.80}"
        )
    if len(dict(entries)) < len(entries):
        raise ConfigError("palette gives one value to two classes")
    return Recoding({value: int(index) for value, index in entries}, orientation)


def _entry(value: Any) -> tuple[int, ...]:
    numbers = np.ravel(ImageColor.getrgb(value) if isinstance(value, str) else value)
    if numbers.dtype.kind not in "iu" or len(numbers) not in (1, 3):
        raise ValueError(value)
    return tuple(numbers.tolist())


def doubt_about(formats: Sequence[str], values: set[int], classes: int) -> str | None:
    """Says what is doubtful about label maps in these formats that together hold these values."""
    if any(format in LOSSY_FORMATS for format in formats):
        return (
            "label maps are saved as JPEG, which makes up values along every edge. "
            "palette=[0, 255], or whichever values or colours are meant, takes the nearest"
        )
    if 255 in values and values <= {0, 255} and classes <= 255:
        return (
            "label maps hold only 0 and 255, and losses often ignore 255. "
            "If it is the foreground, palette=[0, 255] makes it class 1; "
            "palette={0: 0, 255: 255} keeps it"
        )
    return None


def glance_at_label_maps(catalog: Catalog, where: str) -> None:
    """Refuses what a few of them show. `ingest check` looks at all, also in compressed shards."""
    if catalog.chunks or not len(catalog) or not catalog.schema.has_label_maps:
        return
    values, light = set[int](), catalog.without_images()
    for sample in np.unique(np.linspace(0, len(catalog) - 1, _GLANCES).astype(int)):
        block = light.read([sample])
        if block[blocks.FAILURE][0].is_valid:
            break
        with suppress(BadSample):  # the loader will name it
            file = Raster(blocks.cells_of(block, LABEL)(0).value, exif=False)  # type: ignore[arg-type]
            if file.height * file.width > _MOST_PIXELS_AT_A_GLANCE:
                break
            indices = indices_of(file)
            values |= {int(indices.max()), int(indices[indices != 255].max(initial=0))}
        if values - {0, 255}:
            break
    if doubt := doubt_about((), values, len(catalog.classes or ())):
        raise SourceError(f"{where}: {doubt}")
