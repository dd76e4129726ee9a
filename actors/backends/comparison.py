"""Run as a program: compares a back end with `cpu` on known images, and prints each verdict."""

import io
import json
import sys
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from PIL import Image

from actors import backends, blocks
from actors import operations as op
from actors.backends import cpu
from actors.backends.plans import planning
from actors.block_work import BlockWork
from actors.kinds import Settings
from actors.schema import IMAGE, Schema

_TOLERATED_ERROR = 2.0
_IMAGES = 24
# The riskiest comes last, since a crash ends the trial.
_STAGES = {"plain": {}, "fuses": {"fuses": True}, "regions": {"regions": True}}


def _file(number: int) -> bytes:
    """Of many sizes, with each usual subsampling, and some progressive or grey."""
    rows, columns = np.indices((200 + 13 * number, 500 - 11 * number))
    waves = [np.sin(rows / 23), np.cos(columns / 31), np.sin((rows + columns) / 41)]
    image = Image.fromarray((128 + 90 * np.dstack(waves)).astype(np.uint8))
    image, file = image.convert("L" if number % 7 == 6 else "RGB"), io.BytesIO()
    image.save(file, "JPEG", quality=90, subsampling=number % 3, progressive=number % 5 == 4)
    return file.getvalue()


def _draw(key: int, canvas: op.Canvas) -> Iterator[op.Operation]:
    yield op.Crop(key, 3 * key, canvas.height - 5 * key, canvas.width - 7 * key)
    yield op.Resize(48, 40, "bilinear", antialias=key % 2 == 0)
    yield from [op.Flip(horizontal=True), op.Contrast(0.8), op.Saturation(0.7), op.Hue(0.1)]
    yield from [op.Blur(1.0, 5, 5, mirrored=True), op.Rotate(10, bilinear=True)]


def fault(backend: backends.BatchBackend) -> str:
    """Empty if it makes the `cpu` back end's pixels, and decodes the files itself."""
    encoded = pa.table(
        {
            IMAGE: blocks.column_of([*map(_file, range(_IMAGES))], pa.large_binary()),
            blocks.KEY: np.arange(_IMAGES),
            blocks.FAILURE: blocks.failure_column([None] * _IMAGES),
        }
    )
    on_host, planned = (BlockWork(encoded, Schema.usual(encoded), _draw, Settings()) for _ in "12")
    cpu.fill(on_host)
    expected = blocks.ArrayReader(blocks.whole(on_host.block()[IMAGE])).take(range(_IMAGES))
    results = backend.run(planning.Plan(planning.plan(encoded, planned)))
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
