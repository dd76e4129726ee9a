"""A program that compares a back end with `cpu` on known images, and prints each verdict."""

import io
import json
import sys
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from PIL import Image

from actors import backends, blocks
from actors import operations as op
from actors.backends.plans import device_plan
from actors.kinds import Settings
from actors.kinds.schema import IMAGE, Schema
from actors.worker import for_device, on_host
from actors.worker.block_work import BlockWork

_TOLERATED_ERROR = 2.0
_IMAGES = 24
# The riskiest comes last, since a crash ends the trial.
_STAGES = {"plain": {}, "fuses": {"fuses": True}, "regions": {"regions": True}}


def _file(number: int) -> bytes:
    """Makes a test JPEG. They vary in size and subsampling, and some are progressive or grey."""
    rows, columns = np.indices((200 + 13 * number, 500 - 11 * number))
    waves = [np.sin(rows / 23), np.cos(columns / 31), np.sin((rows + columns) / 41)]
    image = Image.fromarray((128 + 90 * np.dstack(waves)).astype(np.uint8))
    image = image.convert("L" if number % 7 == 6 else "RGB")
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90, subsampling=number % 3, progressive=number % 5 == 4)
    return file.getvalue()


def _draw(key: int, canvas: op.Canvas) -> Iterator[op.Operation]:
    yield op.Crop(key, 3 * key, canvas.height - 5 * key, canvas.width - 7 * key)
    yield op.ResizeTo(48, 40, "bilinear", antialias=key % 2 == 0)
    yield from [op.Flip(horizontal=True), op.Contrast(0.8), op.Saturation(0.7), op.Hue(0.1)]
    yield from [op.Blur(1.0, 5, 5, mirrored=True), op.Rotate(10, bilinear=True)]


def fault(backend: backends.BatchBackend) -> str:
    """Says what is wrong with a back end, or returns "" if it decodes and matches `cpu`."""
    encoded = pa.table(
        {
            IMAGE: blocks.column_of([*map(_file, range(_IMAGES))], pa.large_binary()),
            blocks.KEY: np.arange(_IMAGES),
            blocks.FAILURE: blocks.failure_column([None] * _IMAGES),
        }
    )
    hosts, planned = (BlockWork(encoded, Schema.usual(encoded), _draw, Settings()) for _ in "12")
    on_host.fill(hosts)
    expected = blocks.ArrayReader(blocks.whole(hosts.block()[IMAGE])).take(range(_IMAGES))
    results = backend.run(device_plan.DevicePlan(for_device.plan(encoded, planned), IMAGE))
    if results.refused:
        return f"its decoder refused {results.refused} of {_IMAGES} ordinary JPEGs"
    (piece,) = results.pieces[IMAGE]
    error = np.abs(backend.fetch(piece.arrays) - expected.astype(float)).mean((1, 2, 3)).max()
    return f"its pixels are off by {error:.1f} of 255" if error > _TOLERATED_ERROR else ""


def main(name: str, device: str) -> None:
    for stage, abilities in _STAGES.items():
        try:
            verdict = fault(backends.create(name, device, **{"regions": False} | abilities))
        except Exception as error:
            verdict = f"{error!r:.800}"
        print("\n" + json.dumps({stage: verdict}), flush=True)
        if verdict and not abilities:
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
