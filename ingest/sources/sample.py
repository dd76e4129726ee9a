"""One sample as a dict: out of an encoded block, and back into one."""

import json
from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from actors import blocks, kinds
from actors.blocks.fields import PlainFields
from actors.kinds.schema import IMAGE, LABEL, Schema, object_kinds
from actors.kinds.video import VIDEO
from actors.worker.worker import Worker
from ingest.errors import ConfigError, error_for
from ingest.sources.catalog import Catalog

_MEDIA = kinds.Image(), kinds.Volume(), kinds.Vector(), kinds.Video()
_LABEL_MAPS = {(kinds.Image, 2): kinds.LabelMap(), (kinds.Volume, 4): kinds.VolumeLabels()}
"""The kind of a label map, by the kind of the media and the number of the label's axes."""


class Origin(NamedTuple):
    name: str
    schema: Schema
    classes: int
    entry: tuple[Catalog, int] | None = None
    """The catalog and the sample's id in it, from which a mosaic reads its partners."""


class Sample(dict[str, Any]):
    """A decoded sample that remembers its files, so that a recipe decodes as a loader does."""

    def __init__(self, encoded: pa.Table, origin: Origin) -> None:
        decoded = _decoded(encoded, origin.schema, as_stored=False)
        if failure := decoded[blocks.FAILURE][0].as_py():
            # Floats and many bands make no RGB, but a recipe with pixels="stored" takes them.
            decoded = _decoded(encoded, origin.schema, as_stored=True)
            if decoded[blocks.FAILURE][0].is_valid:
                raise error_for(failure, origin.name)
        super().__init__(PlainFields(decoded, ()).of(0))
        for name, kind in origin.schema.followers.items():
            self[name] = kind.unpacked(self[name])
        self._encoded, self.origin = encoded, origin
        self._digests = {name: _digest(value) for name, value in self.items()}

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the catalog out, since each copy would otherwise carry the whole listing."""
        return vars(self) | {"origin": self.origin._replace(entry=None)}

    def unchanged(self) -> dict[str, pa.ChunkedArray]:
        """Returns the encoded columns, with their notes, of the values that are unchanged."""
        same = {name for name, value in self.items() if self._digests.get(name) == _digest(value)}
        if not same.issuperset(objects := object_kinds(self.origin.schema)):
            same -= objects.keys()  # the file's rows may include objects that were left out
        names = (n for n in self._encoded.column_names if n.removeprefix(blocks.NOTES) in same)
        return {name: self._encoded[name] for name in names}


def _decoded(encoded: pa.Table, schema: Schema, *, as_stored: bool) -> pa.Table:
    settings = kinds.Settings(as_stored=as_stored)
    worker = Worker(schema, lambda key, canvas: iter(()), settings)
    return worker.decode(encoded.append_column(blocks.KEY, [[0]]))[0]


def encode(sample: Mapping[str, Any], takes: Collection[str]) -> tuple[pa.Table, Origin]:
    """Returns the sample as an encoded block of one row, without its key.

    `takes` names the kinds of media that the recipe works on. They say what a bare array is.
    """
    origin = sample.origin if isinstance(sample, Sample) else None
    is_video = "videos" in takes and "images" not in takes
    field = origin.schema.lead_name if origin else VIDEO if is_video else IMAGE
    has_media = isinstance(sample, Mapping) and field in sample
    if not has_media or not isinstance(sample.get("index"), Integral):
        raise ConfigError(
            f"a recipe takes a dict with {field!r} and 'index', like source[i], not {sample!r:.80}"
        )
    media = _kind_of(field, np.shape(sample[field]), origin, takes)
    kept = {}
    if isinstance(sample, Sample) and media is sample.origin.schema.lead:
        origin, kept = sample.origin, sample.unchanged()
    else:
        origin = Origin(f"sample {sample['index']}", Schema({field: media}), 0)
    values = {**sample, **{name: np.asarray(sample[name]) for name in object_kinds(sample)}}
    columns = {n: kept[n] if n in kept else _column(n, value) for n, value in values.items()}
    table = pa.table({**columns, **kept, blocks.FAILURE: blocks.failure_column([None])})
    held = {*kept, *origin.schema.media}
    stated = {name: kind for name, kind in origin.schema.items() if name in held}
    for name, kind in object_kinds(sample).items():
        own = origin.schema.get(name)
        stated[name] = own if isinstance(own, type(kind)) else kind
    if label := _LABEL_MAPS.get((type(media), np.ndim(sample.get(LABEL, 0)))):
        stated.setdefault(LABEL, label)
    return table, origin._replace(schema=Schema.usual(table, **stated))


def _kind_of(
    field: str, shape: tuple[int, ...], origin: Origin | None, takes: Collection[str]
) -> kinds.Media:
    """Returns the kind of media that has this shape, of the sample's own and the recipe's."""
    possible = [origin.schema.lead] if origin else []
    possible += [kind for kind in _MEDIA if kind.samples in takes]
    media = next((kind for kind in possible if len(shape) == _axes(kind)), None)
    if media is None or 0 in shape:
        axes = (possible or _MEDIA)[0].axes
        raise ConfigError(f"{field!r} must be {axes}, not of the shape {shape}")
    return media


def _axes(kind: kinds.Media) -> int:
    return kind.dimensions + 1 + isinstance(kind, kinds.Video)


def _column(name: str, value: Any) -> pa.Array:
    if isinstance(value, float) and name == LABEL:
        value = np.float32(value)  # as every source holds it
    if np.isscalar(value):
        return pa.array([value])
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return blocks.column_of([value], blocks.ARRAYS)
    return blocks.column_of([json.dumps(value, default=str)], blocks.JSON)


def _digest(value: Any) -> object:
    if not isinstance(value, np.ndarray):
        return repr(value)
    return value.shape, value.dtype, xxhash.xxh3_128_digest(np.ascontiguousarray(value).data)
