"""Compares each compiled kernel with its library call, under AddressSanitizer and UBSan.

Usage: `python -m tests.support.kernel_fuzzing [--cases N] [--seed N]`, with N cases of each kind.
"""

import argparse
import ctypes
import json
import random
import sys
from collections import Counter

import cv2
import numpy as np

from actors import operations as op
from actors.backends.cpu import compiled, execute
from actors.core import library, padded, tasks
from tests.support.jpeg_fuzzing import under_sanitizers


def side(rng):
    return rng.choice([rng.randint(1, 12), rng.randint(1, 130), 32 * rng.randint(1, 4)])


def factor(rng):
    """Round ones give ties."""
    return rng.choice([rng.uniform(0, 2), rng.uniform(0, 16), rng.randint(0, 30) / 10])


def matrix(rng):
    spreads = np.array([[0.3, 0.3, 20]] * 2) * rng.choice([1, 1, 1, 1e9])
    found = np.eye(2, 3) + spreads * [[rng.gauss() for _ in range(3)] for _ in range(2)]
    if rng.random() < 0.3:
        found[0, 1] = found[1, 0] = rng.choice([0, 1e-8])
    return found.round(rng.choice([1, 15]))


def shift(rng):
    return np.array([[1.0, 0, rng.randint(-9, 9)], [0, 1, rng.randint(-9, 9)]])


def of_any_size(draw):
    return lambda rng: (draw(rng), (side(rng), side(rng)))


def resizing(*manner):
    return of_any_size(lambda rng: op.ResizeTo(side(rng), side(rng), *manner))


def legacy_bicubic(rng):
    """At sizes for which OpenCV takes each of its ways."""
    size = rng.choice([96, 128, 224])
    zoom = rng.uniform(0.6, 2.5)
    sides = [round(size * zoom * rng.uniform(0.85, 1.15)) for _ in range(2)]
    return op.ResizeTo(size, size, "bicubic", False, half_pixel=False), sides


def blur(rng):
    sides = (2 * rng.randint(0, 11) + 1 for _ in range(2))
    return op.Blur(rng.uniform(0.1, 3), *sides, mirrored=rng.random() < 0.5)


BY_FACTOR = op.Brightness, op.Contrast, op.ChannelContrast, op.Saturation, op.HsvSaturation
OPERATIONS = {
    "flip": lambda rng: op.Flip(rng.random() < 0.7),
    "affine": lambda rng: op.Affine(matrix(rng), side(rng), side(rng), False, (1, 2, 3)),
    "shift": lambda rng: op.Affine(shift(rng), side(rng), side(rng), True, (200,)),
    "rotate": lambda rng: op.Rotate(15 * rng.randint(-24, 24), False),
    **{kind.__name__: lambda rng, kind=kind: kind(factor(rng)) for kind in BY_FACTOR},
    "sharpness": lambda rng: op.Sharpness(factor(rng)),
    "hue": lambda rng: op.Hue(rng.choice([rng.uniform(-1, 1), rng.randint(-12, 12) / 24])),
    "blur": blur,
    "pad": lambda rng: op.PadBy(*(rng.choice([0, side(rng)]) for _ in range(4)), (1, 2, 3)),
    "grey": lambda rng: op.Grey(),
    "solarize": lambda rng: op.Solarize(rng.randint(0, 512) / 2),
    "posterize": lambda rng: op.Posterize(rng.randint(0, 8)),
    "autocontrast": lambda rng: op.Autocontrast(),
    "equalize": lambda rng: op.Equalize(),
}
CASES = {
    "bilinear": resizing("bilinear", False),
    "antialiased bilinear": resizing("bilinear", True),
    "antialiased bicubic": resizing("bicubic", True),
    "small legacy bicubic": resizing("bicubic", False, False),
    "legacy bicubic": legacy_bicubic,
    **{name: of_any_size(draw) for name, draw in OPERATIONS.items()},
}
"""Each gives an operation and the sides of its input."""


def picture(rng, height, width):
    """Noise, or patterns that repeat a tie. It ends with its memory, and may have gaps."""
    gap = rng.choice([0, 2])
    pixels = np.random.default_rng(rng.getrandbits(32)).integers(
        256, size=(height, width + gap, 3), dtype=np.uint8
    )
    match rng.randrange(6):
        case 0:
            pixels[:] = pixels[:1]
        case 1:
            pixels[:] = pixels[:, :1]
        case 2:
            pixels[:] = pixels[0, [0, -1]][np.indices(pixels.shape[:2]).sum(0) % 2]
        case 3:
            pixels = pixels // rng.randint(2, 90) + rng.randint(0, 100)
    return pixels[:, gap:]


def compare(name, cases, seed):
    """Returns how many of the cases each kernel made."""
    rng, made, core = random.Random(f"{name} {seed}"), Counter(), library.load()
    for _ in range(cases):
        operation, sides = CASES[name](rng)
        image = picture(rng, *sides)
        steps, after = compiled.leading_steps([operation], tuple(sides))
        if not steps:
            continue
        results = []
        for bits in (0, 256, 512):
            core.cpu_limit_vectors(bits)
            results.append(tasks.transform(image, steps, after))
        assert all(np.array_equal(results[0], other) for other in results[1:]), (operation, sides)
        if results[0] is not None:
            assert np.array_equal(results[0], execute(operation, image)), (operation, sides)
            made[compiled.COMPILED[type(operation)][0](operation, sides)[0]] += 1
    return made


def compare_normalising(cases, seed):
    rng, core = np.random.default_rng(seed), library.load()
    for _ in range(cases):
        shape = *rng.integers(1, [4, 20, 20]), rng.choice([1, 2, 3, 3, 4, 6, 70])
        images = rng.integers(256, size=shape, dtype=np.uint8)
        offset, scale = rng.normal(size=(2, shape[-1])).astype(np.float32) * 100
        planes, vectors, start = map(int, rng.integers([2, 3, 16]))
        expected = np.moveaxis((images - offset) * scale, -1, 1 if planes else -1)
        out = np.empty(start + images.size, np.float32)[start:].reshape(expected.shape)
        core.cpu_limit_vectors(256 * vectors)
        assert tasks.normalize(images, offset, scale, out, bool(planes))
        core.cpu_limit_vectors(512)
        assert out.tobytes() == expected.tobytes(), shape


def compare_padding(cases, seed):
    rng, core = np.random.default_rng(seed), library.load()
    for _ in range(cases):
        (height, width), below, beside = rng.integers(1, 40, 2), *rng.integers(12, size=2)
        image = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
        offset, scale = rng.normal(size=(2, 3)).astype(np.float32) * 100
        expected = np.pad((image - offset) * scale, [(0, below), (0, beside), (0, 0)])
        expected, start = expected.transpose(2, 0, 1)[None], rng.integers(16)
        out = np.empty(start + expected.size, np.float32)[start:].reshape(expected.shape)
        core.cpu_limit_vectors(256 * int(rng.integers(3)))
        assert padded.normalize_padded([image], offset, scale, out)
        core.cpu_limit_vectors(512)
        assert out.tobytes() == expected.tobytes(), (image.shape, out.shape)


def compare_views(cases, seed):
    rng, core = random.Random(seed), library.load()
    for _ in range(cases):
        image, count = picture(rng, side(rng), side(rng)), rng.randint(1, 3)
        out = np.empty((*image.shape[:2], 3 * count), np.uint8)
        masks = [rng.randrange(256) for _ in range(count)]
        views = [[tasks.step("invert_and_mask", image.shape[:2], (256, mask))] for mask in masks]
        core.cpu_limit_vectors(rng.choice([0, 256, 512]))
        (call := tasks.CoreTasks()).add_pixels(image, [(out, views)])
        assert call.run() == [True]
        core.cpu_limit_vectors(512)
        assert np.array_equal(out, np.dstack([image & mask for mask in masks])), out.shape


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--core", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.core:
        print(f"Comparing with seed {options.seed}", file=sys.stderr)
        sys.exit(under_sanitizers(options.seed, ["-O1", *sorted(library.SOURCES.rglob("*.c"))]))
    sanitized = ctypes.CDLL(options.core)
    library.load = lambda: sanitized
    cv2.setNumThreads(0)
    compare_normalising(options.cases, options.seed)
    compare_padding(options.cases, options.seed)
    compare_views(options.cases, options.seed)
    print(json.dumps(sum((compare(n, options.cases, options.seed) for n in CASES), Counter())))
