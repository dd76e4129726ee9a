"""Lays pictures and their titles out on one sheet."""

import io
import lzma
import math
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

_PANEL, _GAP, _LINE = 224, 8, 16
_MOST_BANDS, _TEXT_LINES = 16, 4
_GOLDEN_ANGLE = 137.5
COLOURS = np.array(
    [
        ImageColor.getrgb(f"hsv({n * _GOLDEN_ANGLE % 360},90%,{100 - n % 3 * 20}%)")
        for n in range(256)
    ]
)


class Tile(NamedTuple):
    panels: list[np.ndarray]
    """The uint8 RGB pictures that stand side by side."""
    titles: list[str]
    """The lines below the pictures, each cut to fit."""
    caption: str = ""
    """The sample's caption, which is wrapped."""


def pictures(image: np.ndarray, has_bands: bool) -> list[np.ndarray]:
    """Returns each view in colour, or each channel in grey.

    Other types than bytes span black to white.
    """
    if image.dtype != np.uint8:
        finite = image[np.isfinite(image)]
        ends = (finite.min(), finite.max()) if finite.size else (0, 1)
        image = np.nan_to_num(np.interp(image, ends, (0, 255))).round().astype(np.uint8)
    channels = image.shape[2]
    if channels == 3 or not (has_bands or channels % 3):
        return np.split(image, channels // 3, axis=2)
    return [image[..., [at] * 3] for at in range(min(channels, _MOST_BANDS))]


def overlaid(image: np.ndarray, labels: np.ndarray, fill: int = 0) -> np.ndarray:
    """Returns a colour for each label but 0 and the borders' `fill`."""
    tinted = (image + COLOURS[labels.astype(np.int64) % 256]) // 2
    return np.where(np.isin(labels, (0, fill))[..., None], image, tinted).astype(np.uint8)


def slices(volume: np.ndarray, labels: np.ndarray | None) -> list[np.ndarray]:
    """Returns the first channel along each axis, where the foreground is largest."""
    least, most = np.percentile(np.nan_to_num(volume[::2, ::2, ::2, 0]), (0.5, 99.5))
    marks = np.zeros(volume.shape[:3], np.uint8) if labels is None else labels[..., 0]
    panels = []
    for axis in range(3 if len(volume) > 1 else 1):
        areas = np.moveaxis(marks > 0, axis, 0).sum((1, 2))
        at = int(areas.argmax()) if areas.any() else len(areas) // 2
        grey = np.interp(np.nan_to_num(volume[..., :1].take(at, axis)), (least, most), (0, 255))
        panels.append(
            overlaid(grey.repeat(3, axis=2).astype(np.uint8), np.moveaxis(marks, axis, 0)[at])
        )
    return panels


def compose(title: str, tiles: list[Tile], format: str) -> bytes:
    across = max(1, *(len(tile.panels) for tile in tiles))
    width = across * _PANEL + _GAP
    lines = [[*tile.titles, *_wrapped(tile.caption, width - _GAP)] for tile in tiles]
    height = _PANEL + max(2, *map(len, lines)) * _LINE + 2 * _GAP
    columns = min(len(tiles), max(1, 4 // across, round(math.sqrt(len(tiles) * 1.3 / across))))
    columns = min((columns, max(1, columns - 1)), key=lambda n: -len(tiles) % n)  # the fuller rows
    size = columns * width + _GAP, math.ceil(len(tiles) / columns) * height + 2 * _LINE
    sheet = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(sheet)
    draw.text((_GAP, _GAP), title, "black", _font(True))
    for number, tile in enumerate(tiles):
        left, top = _GAP + number % columns * width, 2 * _LINE + number // columns * height
        for at, pixels in enumerate(tile.panels):
            sheet.paste(fitted(pixels), (left + at * _PANEL, top))
        for row, line in enumerate(lines[number]):
            text = "".join(map(_drawable, line[:200]))
            font = _font(text.isascii())
            while font.getlength(text) > width - _GAP:
                text = text[:-2] + "…"
            place = left, top + _PANEL + 2 + row * _LINE
            draw.text(place, text, "black" if tile.panels else "red", font)
    sheet.save(file := io.BytesIO(), format, quality=90)
    return file.getvalue()


def _wrapped(text: str, width: int) -> list[str]:
    """Breaks at spaces where there are any. The last line takes the rest, and is cut later."""
    rest = "".join(map(_drawable, " ".join(text[:2000].split())))
    lines = list[str]()
    while rest and len(lines) < _TEXT_LINES - 1:
        line = rest[:200]
        while _font(line.isascii()).getlength(line) > width:
            line = line[:-1]
        if line != rest and " " in line:
            line = line.rpartition(" ")[0]
        lines.append(line)
        rest = rest[len(line) :].lstrip()
    return [*lines, rest] if rest else lines


@cache
def _font(is_ascii: bool) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Returns a font.

    Unifont has every script of Unicode's first plane, and a server often has no fonts.
    """
    if is_ascii:
        return ImageFont.load_default(13)
    packed = files(__package__).joinpath("fonts/unifont.otf.xz").read_bytes()
    return ImageFont.truetype(io.BytesIO(lzma.decompress(packed)), _LINE)


def _drawable(letter: str) -> str:
    is_known = letter.isprintable() or letter in "\u200c\u200d\xa0\u3000"  # joiners and spaces
    return letter if is_known and letter <= "\uffff" else f"<{ord(letter):X}>"


def fitted(pixels: np.ndarray) -> Image.Image:
    """Resizes to a panel. A small picture keeps its pixels visible."""
    scale = _PANEL / max(pixels.shape[:2])
    size = max(1, round(pixels.shape[1] * scale)), max(1, round(len(pixels) * scale))
    kernel = Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.LANCZOS
    return Image.fromarray(np.ascontiguousarray(pixels)).resize(size, kernel)
