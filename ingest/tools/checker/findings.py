"""What `check` learns of each sample in an encoded block, by decoding it strictly."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from actors import blocks
from actors.blocks.failures import BadSample
from actors.codecs import stored
from actors.codecs.strict import CheckedImage, check_strictly, decode_strictly
from actors.kinds import LabelMap, Settings, Video
from actors.kinds.objects import BOX_LABELS, BOXES, MASKS
from actors.kinds.schema import Schema
from actors.kinds.video import FRAMES
from actors.operations import Canvas, Crop
from actors.worker.opener import Opener
from ingest.errors import ConfigError, SampleError
from ingest.order import hashing
from ingest.pipeline.bound import BoundRecipe
from ingest.pipeline.pipeline import Pipeline
from ingest.runtime.shipment import Shipment
from ingest.sources.labels.annotations import box_flaws
from ingest.tools.checker.videos import Stretches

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
    """Decodes a block's images, and returns a row of `FINDINGS` for each.

    A label of `tags` numbers, each 0 or 1, marks classes. `recipe` may hold None.
    """
    bound = recipe.open()
    findings = [*_findings(schema, tags, block, bound.settings if bound else Settings())]
    for row, found in enumerate(findings if bound else ()):
        if "reason" not in found:
            findings[row] = _through(bound, block.slice(row, 1), found)
    return pa.Table.from_pylist(findings, FINDINGS)


def examine_videos(videos: Stretches, tags: int, recipe: Shipment, block: pa.Table) -> pa.Table:
    """Decodes every frame of a block's videos, and returns a row of `FINDINGS` for each."""
    bound, findings = recipe.open(), block[blocks.FAILURE].to_pylist()
    has_labels = "label" in block.column_names
    labels = blocks.values_of(blocks.whole(block["label"])) if has_labels else [None] * len(block)
    for at in (at for at in range(len(block)) if not findings[at]):
        try:
            row = block.slice(at, 1)
            findings[at] = videos.describe(row) | {"labels": _classes(labels[at], tags)}
            if bound:
                (key,) = hashing.augmentation_keys(0, 0, row["index"].to_numpy()).tolist()
                findings[at] = _through(bound, videos.again(row, bound.draw, key), findings[at])
        except BadSample as error:
            findings[at] = blocks.describe(error)
    return pa.Table.from_pylist(findings, FINDINGS)


def _through(recipe: BoundRecipe, row: pa.Table, found: dict[str, Any]) -> dict[str, Any]:
    keys = hashing.augmentation_keys(0, 0, row["index"].to_numpy())
    try:
        made = Pipeline(recipe).sample(row.append_column(blocks.KEY, [keys]), name := "")
    except SampleError as error:
        return {"reason": error.reason}
    except ConfigError as error:
        return {"reason": str(error).removeprefix(f"{name}: ").partition("\n")[0]}
    image = made[recipe.schema.lead_name]
    if isinstance(recipe.schema.lead, Video) and (np.diff(made[FRAMES]) == 0).any():
        found = found | {"flaws": ["videos repeat a frame to fill the recipe's clip"]}
    return found | {"result": f"{image.dtype} {'x'.join(map(str, image.shape))}"}


def _findings(
    schema: Schema, tags: int, block: pa.Table, settings: Settings
) -> Iterator[dict[str, Any]]:
    objects = _ObjectChecker(schema, block) if schema.has_objects else None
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


def _decoded(data: memoryview, settings: Settings) -> CheckedImage:
    if settings.as_stored and (tiff := stored.open_tiff(data, exif=settings.exif)):
        pixels = tiff.decode(Crop(0, 0, tiff.height, tiff.width))
        mode = f"{pixels.shape[2]}x{pixels.dtype}"
        return CheckedImage(pixels, "TIFF", mode, tiff.exif_orientation)
    return decode_strictly(data, exif=settings.exif, as_stored=settings.as_stored)


def describe_image(
    value: memoryview | np.ndarray, settings: Settings
) -> tuple[dict[str, Any], Canvas]:
    if not isinstance(value, np.ndarray):
        image = _decoded(value, settings)
    elif np.isfinite(value).all():
        image = CheckedImage(value, "array", str(value.dtype), 1)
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
        # Only the start of each run is sorted, since sorting a whole map takes long.
        return np.unique(np.append(values[0], values[1:][values[1:] != values[:-1]]))
    is_multi_hot = values.dtype.kind == "f" and values.size == tags and {*values} <= {0, 1}
    return np.flatnonzero(values) if is_multi_hot else []


class _ObjectChecker:
    """Finds the flaws of a block's objects, and raises what a loader would."""

    def __init__(self, schema: Schema, block: pa.Table) -> None:
        self._opener = Opener(block, schema, schema.lead_name, Settings())
        self._boxes = blocks.cells_of(block, BOXES)

    def __call__(self, row: int, canvas: Canvas) -> dict[str, Any]:
        self._opener.add_followers(row, canvas)
        corners, notes = self._boxes(row)
        size = np.array(canvas.sides[::-1])
        limits = np.ones(2) if notes and notes["relative"] else size
        found = box_flaws(np.reshape(corners, (-1, 4)), limits).items()
        flaws = [f"boxes {flaw}" for flaw, has in found for _ in range(has.sum())]
        if canvas.orientation != 1 and len(corners):
            flaws.append("images have an EXIF rotation, which their objects are taken to follow")
        if MASKS in canvas.followers:
            patches = canvas.followers[MASKS].patches()  # type: ignore[attr-defined]
            flaws += ["masks are empty" for patch in patches if not patch.pixels.any()]
        return {"labels": canvas.followers[BOX_LABELS].array(), "flaws": flaws}
