"""One image by the quickest libraries at hand, for loaders that bring no operations."""

import cv2
import numpy as np
import simplejpeg

from benchmarks.peers import JITTER, MEAN, RATIO, SCALE, STD

_GREY = np.array([[0.299, 0.587, 0.114]] * 3)
_OFFSET = np.float32(MEAN)[:, None, None] * 255
_SCALE = 1 / (np.float32(STD)[:, None, None] * 255)


def augmented(path: str, size: int, rng: np.random.Generator) -> np.ndarray:
    """uint8 H,W,3. Each call releases the GIL."""
    cv2.setNumThreads(0)
    with open(path, "rb") as file:
        image = simplejpeg.decode_jpeg(file.read(), "RGB")
    rows, columns = image.shape[:2]
    for _ in range(10):
        area, ratio = rows * columns * rng.uniform(*SCALE), np.exp(rng.uniform(*np.log(RATIO)))
        height, width = round((area / ratio) ** 0.5), round((area * ratio) ** 0.5)
        if height <= rows and width <= columns:
            top, left = rng.integers(rows - height + 1), rng.integers(columns - width + 1)
            image = image[top : top + height, left : left + width]
            break
    image = cv2.resize(image, (size, size))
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


def normalised(images: list[np.ndarray] | np.ndarray) -> np.ndarray:
    batch = np.empty((len(images), 3, *images[0].shape[:2]), np.float32)
    for image, out in zip(images, batch, strict=True):
        out[...] = cv2.split(image)
        out -= _OFFSET
        out *= _SCALE
    return batch
