"""The work on a block whose samples are arrays already: volumes, or feature vectors."""

import time
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks, user_functions
from actors.failures import BadRecipe, RowFailure
from actors.fields import Fields
from actors.operations import Canvas, Draw, UserFunction
from actors.volumes import kernels
from actors.volumes.operations import VolumeCanvas, Window

VOLUME = "__volume"
VOLUME_TYPE = pa.struct(
    [("sides", pa.list_(pa.int64())), ("boxes", pa.list_(pa.int64())), ("cut", pa.bool_())]
)
"""Of the whole case. With `cut`, the reader has applied the sample's first operation."""


def first_window(draw: Draw, key: int, canvas: VolumeCanvas) -> Window | None:
    """All that needs to be read of a volume."""
    first = next(draw(key, canvas), None)
    return first if isinstance(first, Window) else None


def transform_arrays(encoded: pa.Table, draw: Draw) -> pa.Table:
    started, rows = time.perf_counter(), len(encoded)
    failures, keys = encoded[blocks.FAILURE].to_pylist(), encoded[blocks.KEY].to_pylist()
    are_volumes = VOLUME in encoded.column_names
    volumes = encoded[VOLUME].to_pylist() if are_volumes else [None] * rows
    moved = ["image", "label"] if are_volumes and "label" in encoded.column_names else ["image"]
    readers = [blocks.ArrayReader(blocks.whole(encoded[name])) for name in moved]
    writers = {name: blocks.ArrayWriter(rows) for name in ["image", blocks.LABEL_MAP][: len(moved)]}
    fields = Fields(encoded, moved)
    for row in range(rows):
        done: tuple[np.ndarray | None, ...] = None, None
        if failures[row] is None:
            image, *labels = (reader.take(range(row, row + 1))[0] for reader in readers)
            try:
                done = _Row(fields, row, image, *labels).run(draw, keys[row], volumes[row])
            except RowFailure as failure:
                failures[row] = blocks.describe(failure)
        for writer, array in zip(writers.values(), done, strict=False):
            writer.append(array, kernels.copy_voxels)
    columns = {name: writer.finish() for name, writer in writers.items()}
    columns |= fields.columns(failures)
    return blocks.decoded(encoded, columns, failures, time.perf_counter() - started)


class _Row:
    def __init__(
        self, fields: Fields, row: int, image: np.ndarray, labels: np.ndarray | None = None
    ) -> None:
        self._fields, self._row, self._image, self._labels = fields, row, image, labels
        for array in (image, labels):
            if array is not None:
                array.flags.writeable = False  # the block may be a rank's cached copy

    def run(
        self, draw: Draw, key: int, volume: dict[str, Any] | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        canvas = VolumeCanvas.of(volume["sides"], volume["boxes"]) if volume else Canvas(1, 1)
        for number, operation in enumerate(draw(key, canvas)):
            operation.reshape(canvas)
            if isinstance(operation, UserFunction):
                self._call(operation)
                if isinstance(canvas, VolumeCanvas):
                    canvas.depth, canvas.height, canvas.width = self._image.shape[:3]
            elif number or not (volume and volume["cut"]):
                self._image, self._labels = kernels.execute(operation, self._image, self._labels)
        return self._image, self._labels

    def _call(self, function: UserFunction) -> None:
        fields = self._fields.of(self._row)
        if self._labels is not None:
            fields["label"] = self._labels.copy()
        self._image = user_functions.call(function, self._image.copy(), fields)
        if self._labels is None:
            return
        self._labels, shape = np.array(fields.pop("label")), (*self._image.shape[:3], 1)
        if self._labels.shape != shape or self._labels.dtype.kind not in "biu":
            raise BadRecipe(
                f"Map must keep the labels as integers of the shape {shape}, "
                f"not {self._labels.dtype} {self._labels.shape}"
            )
