"""One sample as a dict: out of an encoded block, and back into one."""

import json
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from actors import blocks, kinds
from actors.fields import Fields
from actors.schema import IMAGE, LABEL, Schema, object_kinds
from actors.several_images import further_images, worker_class
from ingest.errors import ConfigError, error_for

_LEADS = {1: kinds.Vector(), 3: kinds.Image(), 4: kinds.Volume()}
_LABELS = {(3, 2): kinds.LabelMap(), (4, 4): kinds.VolumeLabels()}
"""By the axes of the image, and of the label."""


class Origin(NamedTuple):
    name: str
    schema: Schema
    classes: int
    add_partners: Callable[[Any, pa.Table, np.ndarray], pa.Table] | None = None
    """Reads those of a mosaic into the sample's block."""


class Sample(dict[str, Any]):
    """It remembers its files, so that a recipe can decode them as it does in a loader."""

    def __init__(self, encoded: pa.Table, origin: Origin) -> None:
        decoded = _decoded(encoded, origin.schema, as_stored=False)
        if failure := decoded[blocks.FAILURE][0].as_py():
            # Floats and many bands make no RGB, but a recipe with pixels="stored" takes them.
            decoded = _decoded(encoded, origin.schema, as_stored=True)
            if decoded[blocks.FAILURE][0].is_valid:
                raise error_for(failure, origin.name)
        super().__init__(Fields(decoded, ()).of(0))
        for name, kind in origin.schema.followers.items():
            self[name] = kind.unpacked(self[name])
        self._encoded, self.origin = encoded, origin
        self._digests = {name: _digest(value) for name, value in self.items()}

    def __getstate__(self) -> dict[str, Any]:
        """Or each sample would take its whole source along."""
        return vars(self) | {"origin": self.origin._replace(add_partners=None)}

    def unchanged(self) -> dict[str, pa.ChunkedArray]:
        """The encoded columns, with their notes, of the values that the user has left alone."""
        same = {name for name, value in self.items() if self._digests.get(name) == _digest(value)}
        if not same.issuperset(objects := object_kinds(self.origin.schema)):
            same -= objects.keys()  # the file's rows may include objects that were left out
        names = (n for n in self._encoded.column_names if n.removeprefix(blocks.NOTES) in same)
        return {name: self._encoded[name] for name in names}


def _decoded(encoded: pa.Table, schema: Schema, *, as_stored: bool) -> pa.Table:
    settings = kinds.Settings(as_stored=as_stored)
    worker = worker_class(schema)(schema, lambda key, canvas: iter(()), settings)
    return worker(encoded.append_column(blocks.KEY, [[0]]))


def encode(sample: Mapping[str, Any]) -> tuple[pa.Table, Origin]:
    """A block of one row, without its key."""
    has_image = isinstance(sample, Mapping) and IMAGE in sample
    if not has_image or not isinstance(sample.get("index"), Integral):
        raise ConfigError(
            f"a recipe takes a dict with 'image' and 'index', like source[i], not {sample!r:.80}"
        )
    shape, kept = np.shape(sample[IMAGE]), {}
    if len(shape) not in _LEADS or 0 in shape:
        raise ConfigError(f"'image' must be H,W,C, not of the shape {shape}")
    origin = Origin(f"sample {sample['index']}", Schema({IMAGE: _LEADS[len(shape)]}), 0)
    if isinstance(sample, Sample) and type(sample.origin.schema.lead) is type(origin.schema.lead):
        origin, kept = sample.origin, sample.unchanged()
    values = {**sample, **{name: np.asarray(sample[name]) for name in object_kinds(sample)}}
    columns = {n: kept[n] if n in kept else _column(n, value) for n, value in values.items()}
    table = pa.table({**columns, **kept, blocks.FAILURE: blocks.failure_column([None])})
    held = {*kept, IMAGE, *further_images(origin.schema)}
    stated = {name: kind for name, kind in origin.schema.items() if name in held}
    for name, kind in object_kinds(sample).items():
        own = origin.schema.get(name)
        stated[name] = own if isinstance(own, type(kind)) else kind
    if label := _LABELS.get((len(shape), np.ndim(sample.get(LABEL, 0)))):
        stated.setdefault(LABEL, label)
    return table, origin._replace(schema=Schema.usual(table, **stated))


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
