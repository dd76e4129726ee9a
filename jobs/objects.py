"""Boxes, masks and keypoints in the commands: drawn for `preview`, and counted for `check`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw, ImageFont

from actors import blocks, kinds
from actors.kinds.objects import BOX_LABELS, BOXES, CROWD, KEYPOINTS, MASKS
from actors.opening import Opener
from actors.operations import Canvas
from actors.schema import Schema
from ingest.sources.annotations import box_flaws
from jobs import sheets


def drawn(values: Mapping[str, Any], classes: Sequence[str] | None) -> np.ndarray:
    """A decoded row's image with its objects, at a panel's size, so that lines stay sharp."""
    pixels, labels = values["image"], values[BOX_LABELS].tolist()
    colours = [tuple(sheets.COLOURS[(at + 1) % 256].tolist()) for at in range(len(labels))]
    if MASKS in values:
        numbers = np.zeros(pixels.shape[:2], np.int64)
        for at, mask in enumerate(kinds.Masks().unpacked(values[MASKS])):
            numbers[mask] = at + 1
        pixels = sheets.overlaid(pixels, numbers)
    panel = sheets.fitted(pixels)
    draw, scale = ImageDraw.Draw(panel), np.divide(panel.size, pixels.shape[1::-1])
    for at, (box, label, colour) in enumerate(zip(values[BOXES], labels, colours, strict=True)):
        corners = (box.reshape(2, 2) * scale).clip(0, np.array(panel.size) - 1).ravel().tolist()
        draw.rectangle(corners, outline=colour)
        name = classes[label] if classes and classes[label].isascii() else str(label)
        name += " (crowd)" * bool(CROWD in values and values[CROWD][at])
        _caption(draw, corners[:2], " ".join(name.split())[:24], colour, panel)
        for x, y, visibility in values[KEYPOINTS][at] if KEYPOINTS in values else ():
            if visibility:
                draw.circle(
                    (x * scale[0], y * scale[1]), 2, colour if visibility > 1 else None, "white"
                )
    return np.asarray(panel)


def _caption(draw: Any, corner: list[float], text: str, colour: Any, panel: Image.Image) -> None:
    font = ImageFont.load_default(9)
    place = min(corner[0], panel.width - font.getlength(text)), max(0, corner[1] - 10)
    draw.text(place, text, colour, font, stroke_width=1, stroke_fill="black")


class Examiner:
    """Of an encoded block's rows. It raises what a loader would."""

    def __init__(self, schema: Schema, block: pa.Table) -> None:
        self._opener = Opener(block, schema, kinds.Settings())
        self._boxes = blocks.cells_of(block, BOXES)

    def __call__(self, row: int, canvas: Canvas) -> dict[str, Any]:
        self._opener.add_followers(row, canvas)
        (corners, notes), size = self._boxes(row), np.array(canvas.sides[::-1])
        limits = np.ones(2) if notes and notes["relative"] else size
        found = box_flaws(np.reshape(corners, (-1, 4)), limits).items()
        flaws = [f"boxes {flaw}" for flaw, has in found for _ in range(has.sum())]
        if canvas.orientation != 1 and len(corners):
            flaws.append("images have an EXIF rotation, which their objects are taken to follow")
        if MASKS in canvas.followers:
            patches = canvas.followers[MASKS].patches()  # type: ignore[attr-defined]
            flaws += ["masks are empty" for patch in patches if not patch.pixels.any()]
        return {"labels": canvas.followers[BOX_LABELS].array(), "flaws": flaws}
