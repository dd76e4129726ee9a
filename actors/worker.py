"""Turns an encoded Arrow block into a decoded one."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from actors import blocks, user_functions
from actors.backends import cpu
from actors.failures import RowFailure
from actors.fields import Fields
from actors.images import open_picture
from actors.operations import Canvas, Draw, Operation, UserFunction


@dataclass(frozen=True)
class Worker:
    draw: Draw
    exif: bool

    def __call__(self, encoded: pa.Table) -> pa.Table:
        started = time.perf_counter()
        files = blocks.BytesReader(blocks.whole(encoded["image"]))
        failures = encoded[blocks.FAILURE].to_pylist()
        fields = Fields(encoded)
        images = blocks.ArrayWriter(len(encoded))
        for row, key in enumerate(encoded[blocks.KEY].to_pylist()):
            image = None
            if failures[row] is None:
                try:
                    image = self._render(bytearray(files.span(row, row + 1).data), key, fields, row)
                except RowFailure as failure:
                    failures[row] = blocks.describe(failure)
            images.append(image)
        seconds = np.full(len(encoded), (time.perf_counter() - started) / max(len(encoded), 1))
        if blocks.SECONDS in encoded.column_names:
            seconds += encoded[blocks.SECONDS].to_numpy()
        columns = {"image": images.finish(), **fields.columns(failures)}
        return pa.table(
            {**columns, blocks.FAILURE: blocks.failure_column(failures), blocks.SECONDS: seconds}
        )

    def _render(self, data: bytearray, key: int, fields: Fields, row: int) -> np.ndarray:
        picture = open_picture(data, exif=self.exif)
        canvas = Canvas(picture.height, picture.width)
        drawn = self.draw(key, canvas)
        operations, function = _up_to_user_function(drawn, canvas)
        image = cpu.render(picture, operations)
        while function is not None:
            image = user_functions.call(function, image, fields.of(row))
            canvas.height, canvas.width = image.shape[:2]
            operations, function = _up_to_user_function(drawn, canvas)
            for operation in operations:
                image = cpu.execute(operation, image)
        return image


def _up_to_user_function(
    drawn: Iterator[Operation], canvas: Canvas
) -> tuple[list[Operation], UserFunction | None]:
    operations: list[Operation] = []
    for operation in drawn:
        if isinstance(operation, UserFunction):
            return operations, operation
        operation.reshape(canvas)
        operations.append(operation)
    return operations, None
