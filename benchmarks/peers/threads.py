"""Samples by the quickest libraries that pip installs, for loaders that bring no operations.

Every call into them releases the GIL.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from benchmarks.peers import JITTER, MEAN, RATIO, SCALE, STD

Window = tuple[slice, slice]

_GREY = np.array([[0.299, 0.587, 0.114]] * 3)
_SCALE = 1 / (np.float32(STD) * 255)
_OFFSET = np.float32(MEAN) / np.float32(STD)
_LEVELS = np.arange(256)

cv2.setNumThreads(0)


def random_window(rows: int, columns: int, rng: np.random.Generator) -> Window:
    for _ in range(10):
        area = rows * columns * rng.uniform(*SCALE)
        ratio = math.exp(rng.uniform(*map(math.log, RATIO)))
        height, width = round((area / ratio) ** 0.5), round((area * ratio) ** 0.5)
        if height <= rows and width <= columns:
            top, left = int(rng.integers(rows - height + 1)), int(rng.integers(columns - width + 1))
            return slice(top, top + height), slice(left, left + width)
    return slice(0, rows), slice(0, columns)


def _crops(path: str, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Stops decoding below the lowest, by lowering the height in a baseline file's header."""
    data, at = bytearray(Path(path).read_bytes()), 2
    while data[at + 1] not in (0xC0, 0xC1, 0xC2):
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    rows, columns = int.from_bytes(data[at + 5 : at + 7]), int.from_bytes(data[at + 7 : at + 9])
    windows = [random_window(rows, columns, rng) for _ in range(count)]
    if data[at + 1] != 0xC2:
        data[at + 5 : at + 7] = max(window[0].stop for window in windows).to_bytes(2)
    image = simplejpeg.decode_jpeg(data, "RGB", strict=False)
    return [image[window] for window in windows]


def imagenet(path: str, size: int, rng: np.random.Generator) -> np.ndarray:
    """uint8 H,W,3."""
    image = cv2.resize(_crops(path, 1, rng)[0], (size, size))
    image = cv2.flip(image, 1) if rng.random() < 0.5 else image
    for step in rng.permutation(3):
        factor = rng.uniform(1 - JITTER, 1 + JITTER)
        if step == 0:
            image = cv2.convertScaleAbs(image, alpha=factor)
        elif step == 1:
            mean = round(_GREY[0] @ cv2.mean(image)[:3])
            image = cv2.addWeighted(image, factor, image, 0, (1 - factor) * mean)
        else:
            image = cv2.transform(image, _GREY + factor * (np.eye(3) - _GREY))
    return image


def normalised(images: Sequence[np.ndarray]) -> np.ndarray:
    batch = np.empty((len(images), 3, *images[0].shape[:2]), np.float32)
    for image, planes in zip(images, batch, strict=True):
        for channel, plane in enumerate(cv2.split(image)):
            np.multiply(plane, _SCALE[channel], out=planes[channel])
            planes[channel] -= _OFFSET[channel]
    return batch


def _distorted(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    for step in rng.permutation(4):
        factor = rng.uniform(0.2, 1.8)
        if step == 0:
            image = cv2.convertScaleAbs(image, alpha=factor)
        elif step == 1:
            means = (1 - factor) * np.array(cv2.mean(image)[:3])
            image = cv2.transform(image, np.column_stack([factor * np.eye(3), means]))
        else:
            table = np.repeat(_LEVELS[:, None, None], 3, axis=2).astype(np.uint8)
            if step == 2:
                table[:, 0, 1] = np.minimum(_LEVELS * factor, 255)
            else:
                table[:, 0, 0] = (_LEVELS + round(256 * rng.uniform(-0.2, 0.2))) % 256
            hsv = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL), table)
            image = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)
    return image


def _view(crop: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    view = cv2.resize(crop, (size, size), interpolation=cv2.INTER_CUBIC)
    view = cv2.flip(view, 1) if rng.random() < 0.5 else view
    view = _distorted(view, rng) if rng.random() < 0.8 else view
    view = cv2.transform(view, _GREY) if rng.random() < 0.2 else view
    if rng.random() < 0.5:
        view = cv2.GaussianBlur(view, (0, 0), rng.uniform(0.1, 2), borderType=cv2.BORDER_CONSTANT)
    return view


def simclr(path: str, size: int, rng: np.random.Generator) -> np.ndarray:
    """uint8 H,W,6: two views from one decode."""
    both = np.empty((size, size, 6), np.uint8)
    views = [_view(crop, size, rng) for crop in _crops(path, 2, rng)]
    cv2.mixChannels(views, [both], np.repeat(np.arange(6), 2).tolist())
    return both


def scaled(images: Sequence[np.ndarray]) -> np.ndarray:
    batch = np.empty((len(images), *images[0].shape), np.float32)
    for image, out in zip(images, batch, strict=True):
        np.multiply(image, np.float32(1 / 255), out=out)
    return batch
