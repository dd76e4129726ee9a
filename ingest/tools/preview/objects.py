"""Draws boxes, masks and keypoints on an image."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from actors import kinds
from actors.kinds.objects import BOX_LABELS, BOXES, CROWD, KEYPOINTS, MASKS
from ingest.tools.preview import sheets


def drawn(values: Mapping[str, Any], classes: Sequence[str] | None) -> np.ndarray:
    """Draws a decoded row's objects on its image, at a panel's size so that lines stay sharp."""
    pixels, labels = values["image"], values[BOX_LABELS].tolist()
    colours = [tuple(sheets.COLOURS[(at + 1) % 256].tolist()) for at in range(len(labels))]
    if MASKS in values:
        numbers = np.zeros(pixels.shape[:2], np.int64)
        for at, mask in enumerate(kinds.Masks().unpacked(values[MASKS])):
            numbers[mask] = at + 1
        pixels = sheets.overlaid(pixels, numbers)
    panel = sheets.fitted(pixels)
    draw = ImageDraw.Draw(panel)
    scale = np.divide(panel.size, pixels.shape[1::-1])
    for at, (box, label, colour) in enumerate(zip(values[BOXES], labels, colours, strict=True)):
        corners = (box.reshape(2, 2) * scale).clip(0, np.array(panel.size) - 1).ravel().tolist()
        draw.rectangle(corners, outline=colour)
        name = classes[label] if classes and classes[label].isascii() else str(label)
        if CROWD in values and values[CROWD][at]:
            name += " (crowd)"
        _name_box(draw, corners[:2], " ".join(name.split())[:24], colour, panel)
        for x, y, visibility in values[KEYPOINTS][at] if KEYPOINTS in values else ():
            if visibility:
                draw.circle(
                    (x * scale[0], y * scale[1]), 2, colour if visibility > 1 else None, "white"
                )
    return np.asarray(panel)


def _name_box(draw: Any, corner: list[float], text: str, colour: Any, panel: Image.Image) -> None:
    font = ImageFont.load_default(9)
    place = min(corner[0], panel.width - font.getlength(text)), max(0, corner[1] - 10)
    draw.text(place, text, colour, font, stroke_width=1, stroke_fill="black")
