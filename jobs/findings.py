"""What `check` learns of each sample in an encoded block, by decoding it strictly."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from actors import blocks
from actors.failures import BadSample
from actors.kinds import LabelMap, Settings
from actors.media import stored
from actors.media.strict import Decoded, check_strictly, decode_strictly
from actors.operations import Canvas, Crop
from actors.schema import Schema
from ingest.batches.assembly import Block, Rows, assemble
from ingest.errors import ConfigError
from ingest.order import hashing
from ingest.recipes.bound import BoundRecipe
from ingest.sources.shipping import Shipment
from jobs.objects import Examiner

FINDINGS = pa.schema(
    [
        ("reason", pa.string()),
        ("format", pa.string()),
        ("mode", pa.string()),
        ("size", pa.string()),
        ("digest", pa.binary(16)),
        ("labels", pa.list_(pa.int64())),
        ("flaws", pa.list_(pa.string())),
        ("result", pa.string()),
    ]
)


def examine(schema: Schema, tags: int, recipe: Shipment, block: pa.Table) -> pa.Table:
    """A label of `tags` numbers, each 0 or 1, marks classes. `recipe` may hold None."""
    bound = recipe.open()
    findings = [*_findings(schema, tags, block, bound.settings if bound else Settings())]
    for row, found in enumerate(findings if bound else ()):
        if "reason" not in found:
            findings[row] = _through(bound, block.slice(row, 1), found)
    return pa.Table.from_pylist(findings, FINDINGS)


def _through(recipe: BoundRecipe, row: pa.Table, found: dict[str, Any]) -> dict[str, Any]:
    """As in the first epoch."""
    keys = hashing.augmentation_keys(0, 0, row["index"].to_numpy())
    made = Block(recipe.worker()(row.append_column(blocks.KEY, [keys])))
    if made.failures:
        return {"reason": made.failures[0]["reason"].partition("\n")[0]}
    try:
        batch = recipe.finisher()(assemble(Rows(made, range(1)), 1, str), mixes=False)
    except ConfigError as error:
        return {"reason": str(error)}
    image = batch["image"][0]
    return found | {"result": f"{image.dtype} {'x'.join(map(str, image.shape))}"}


def _findings(
    schema: Schema, tags: int, block: pa.Table, settings: Settings
) -> Iterator[dict[str, Any]]:
    objects = Examiner(schema, block) if schema.has_objects else None
    images = blocks.cells_of(block, "image")
    has_maps = "label" in block.column_names and block["label"].type == pa.large_binary()
    maps = blocks.cells_of(block, "label") if has_maps else None
    has_values = "label" in block.column_names and not has_maps
    labels = blocks.values_of(blocks.whole(block["label"])) if has_values else [None] * len(block)
    for row, failure in enumerate(block[blocks.FAILURE].to_pylist()):
        if failure:
            yield failure
            continue
        try:
            found, canvas = describe_image(images(row).value, settings)
            if objects:
                yield found | objects(row, canvas)
            elif maps:
                yield found | _label_map(maps(row), canvas)
            else:
                yield found | {"labels": _classes(labels[row], tags)}
        except BadSample as error:
            yield blocks.describe(error)


def _decoded(data: memoryview, settings: Settings) -> Decoded:
    if settings.as_stored and (tiff := stored.open_tiff(data, exif=settings.exif)):
        pixels = tiff.decode(Crop(0, 0, tiff.height, tiff.width))
        mode = f"{pixels.shape[2]}x{pixels.dtype}"
        return Decoded(pixels, "TIFF", mode, tiff.exif_orientation)
    return decode_strictly(data, exif=settings.exif, as_stored=settings.as_stored)


def describe_image(
    value: memoryview | np.ndarray, settings: Settings
) -> tuple[dict[str, Any], Canvas]:
    if not isinstance(value, np.ndarray):
        image = _decoded(value, settings)
    elif np.isfinite(value).all():
        image = Decoded(value, "array", str(value.dtype), 1)
    else:
        raise BadSample("it holds NaN or infinite values")
    shape = image.pixels.shape
    digest = xxhash.xxh3_128(str(shape).encode())
    digest.update(np.ascontiguousarray(image.pixels).data)
    found = {
        "format": image.format,
        "mode": image.mode,
        "size": "x".join(map(str, shape if image.format == "array" else shape[1::-1])),
        "digest": digest.digest(),
    }
    return found, Canvas(*shape[:2], orientation=image.orientation)


def _label_map(cell: blocks.Cell, canvas: Canvas) -> dict[str, Any]:
    indices = LabelMap().open(cell, canvas, Settings()).array()
    try:
        check_strictly(cell.value)  # type: ignore[arg-type]
    except BadSample as failure:
        name = f"its label map {cell.notes or ''}".strip()
        raise BadSample(f"{name}: {failure}") from None
    return {"labels": _classes(indices, 0)}


def _classes(label: Any, tags: int) -> Any:
    values = np.ravel(label)
    if values.dtype.kind in "iu" and values.size:
        # Only where the value changes, since sorting a whole map takes long.
        return np.unique(np.append(values[0], values[1:][values[1:] != values[:-1]]))
    is_multi_hot = values.dtype.kind == "f" and values.size == tags and {*values} <= {0, 1}
    return np.flatnonzero(values) if is_multi_hot else []
