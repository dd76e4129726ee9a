"""Compares each compiled kernel with its library call, under AddressSanitizer and UBSan.

AVX-512, AVX2 and portable C must give the same bytes, within one level of the library's.

Usage: `python -m tests.support.kernel_fuzzing [--cases N] [--seed N]`, with N cases of each kind.
"""

import argparse
import ctypes
import io
import json
import random
import struct
import sys
import zlib

import cv2
import numpy as np
from PIL import Image

from actors import operations as op
from actors.backends.cpu import compiled, execute, volumes
from actors.codecs import png
from actors.codecs.exif import turn_upright
from actors.core import labels, library, padded, tasks
from actors.operations.mappings import Filter
from tests.support.jpeg_fuzzing import any_crop, under_sanitizers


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


def in_proportion(*manner):
    """At the usual sizes, for which the wide loops run."""

    def draw(rng):
        size, zoom = rng.choice([96, 128, 224]), rng.uniform(0.4, 4.5)
        sides = [round(size * zoom * rng.uniform(0.85, 1.15)) for _ in range(2)]
        return op.ResizeTo(size, size, *manner), sides

    return draw


def shifts(rng, *sides):
    return np.random.default_rng(rng.getrandbits(32)).normal(0, 4, (*sides, 2)).astype(np.float32)


def displace(rng):
    sides = side(rng), side(rng)
    return op.Displace(shifts(rng, *sides), rng.random() < 0.5, (9,)), sides


def perspective(rng):
    slope = [rng.gauss(0, 0.002), rng.gauss(0, 0.002), 1]
    return op.Perspective(np.vstack([matrix(rng), slope]), rng.random() < 0.5, (1, 2, 3))


def blur(rng):
    sides = (2 * rng.randint(0, 11) + 1 for _ in range(2))
    return op.Blur(rng.uniform(0.1, 3), *sides, mirrored=rng.random() < 0.5)


BY_FACTOR = op.Brightness, op.Contrast, op.ChannelContrast, op.Saturation, op.HsvSaturation
OPERATIONS = {
    "flip": lambda rng: op.Flip(rng.random() < 0.7),
    "affine": lambda rng: op.Affine(matrix(rng), side(rng), side(rng), False, (1, 2, 3)),
    "bilinear affine": lambda rng: op.Affine(matrix(rng), side(rng), side(rng), True, (1, 2, 3)),
    "bicubic affine": lambda rng: op.BicubicAffine(matrix(rng), side(rng), side(rng), True, (99,)),
    "perspective": perspective,
    "deform": lambda rng: op.Deform(shifts(rng, 5, 5)),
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
    "equalize grey": lambda rng: op.EqualizeGrey(),
}
CASES = {
    "bilinear": resizing("bilinear", False),
    "antialiased bilinear": resizing("bilinear", True),
    "antialiased bicubic": resizing("bicubic", True),
    "small legacy bicubic": resizing("bicubic", False, False),
    "small bicubic": resizing("bicubic", False),
    "legacy bicubic": in_proportion("bicubic", False, False),
    "large antialiased": in_proportion("bilinear", True),
    "displace": displace,
    **{name: of_any_size(draw) for name, draw in OPERATIONS.items()},
}
"""Each gives an operation and the sides of its input."""
EXACT = {
    *("bilinear", "antialiased bilinear", "antialiased bicubic", "large antialiased"),
    *("flip", "affine", "shift", "rotate", "pad", "grey", "solarize", "posterize"),
    *("autocontrast", "equalize", "equalize grey"),
}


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


def on_each_processor(function, *arguments):
    """Returns the result, which must be the same with vectors of every width."""
    results = []
    for bits in (0, 256, 512):
        library.load().cpu_limit_vectors(bits)
        results.append(function(*arguments))
    assert results[0] is not None
    assert all(np.array_equal(results[0], other) for other in results[1:]), "the vectors differ"
    return results[0]


def in_core(operations, image):
    steps, after = compiled.leading_steps(operations, image.shape[:2])
    assert len(steps) == len(operations), operations
    return on_each_processor(tasks.transform, image, steps, after)


def compare(name, cases, seed):
    rng, total, count = random.Random(f"{name} {seed}"), 0, 0
    for _ in range(cases):
        operation, sides = CASES[name](rng)
        image = picture(rng, *sides)
        error = in_core([operation], image).astype(int) - execute(operation, image.copy())
        assert np.abs(error).max() <= (name not in EXACT), (operation, sides)
        total, count = total + error.mean(), count + 1
    assert abs(total / count) < 0.05, "the rounding leans to one side"


def compare_kept_parts(cases, seed):
    """A resize makes only what a crop after it keeps, and a JPEG is decoded only that far."""
    rng = random.Random(seed)
    for _ in range(cases):
        manner = rng.choice(["bilinear", "bicubic"]), rng.random() < 0.5
        resize = op.ResizeTo(
            side(rng), side(rng), *manner, manner != ("bicubic", False) or rng.random() < 0.5
        )
        crop = any_crop(rng, resize.height, resize.width)
        file = cv2.imencode(".jpg", picture(rng, 5 + side(rng), 5 + side(rng)))[1]
        orientation = rng.randint(1, 8)
        image = turn_upright(cv2.imdecode(file, cv2.IMREAD_COLOR)[..., ::-1], orientation)
        expected = execute(crop, in_core([resize], image))
        assert np.array_equal(in_core([resize, crop], image), expected), (resize, crop)
        steps, after = compiled.leading_steps([resize, crop], image.shape[:2])
        call, out = tasks.CoreTasks(), np.empty((*after, 3), np.uint8)
        call.add_jpeg(file, (orientation, 0, 0, *image.shape[:2]), [(out, [steps])])
        assert call.run() == [True] and np.array_equal(out, expected), (resize, crop, orientation)


def label_map(rng):
    """Patches of one value, or noise."""
    (height, width), patch = rng.integers(1, 90, 2), rng.choice([1, 3, 13, 40])
    values = rng.integers(rng.choice([2, 256]), size=(height, width), dtype=np.uint8)
    return values.repeat(patch, 0).repeat(patch, 1)[:height, :width].copy()


def compare_label_maps(cases, seed):
    rng = np.random.default_rng(seed)
    for _ in range(cases):
        values, fill = label_map(rng), int(rng.integers(256))
        rows, columns = (np.sort(rng.integers(-1, n, rng.integers(1, 99))) for n in values.shape)
        taps = [rng.permutation(one) if rng.random() < 0.3 else one for one in (rows, columns)]
        expected = np.pad(values, (0, 1), constant_values=fill)[np.ix_(*taps)]
        assert np.array_equal(labels.chosen(values, taps, fill), expected)
        counts = np.bincount(expected.ravel(), minlength=256)
        assert np.array_equal(labels.counts(values, taps, fill), counts)
        wide = np.empty(values.size + 3, np.int64)[rng.integers(4) :][: values.size]
        assert labels.widen(values.ravel(), -1, wide)
        assert np.array_equal(wide, values.ravel().astype(int) - 1)


def compare_png_filters(cases, seed):
    """Any bytes are the changes of some picture. Mostly zeros, they reach the quick ways."""
    rng = np.random.default_rng(seed)
    for _ in range(cases):
        (height, width), share = rng.integers(1, 90, 2), rng.choice([0.003, 0.03, 1])
        rows = rng.integers(256, size=(height, 1 + width), dtype=np.uint8)
        rows *= rng.random(rows.shape) < share
        rows[:, 0] = rng.integers(5, size=height)
        file = png_of(rows.tobytes(), int(height), int(width))
        assert np.array_equal(png.plain_values(file), Image.open(io.BytesIO(file)))


def png_of(rows, height, width):
    header = struct.pack(">IIB4x", width, height, 8)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    framed = ((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def compare_floats(cases, seed):
    """Filters of volumes, and the blending of a batch, give the very bits that NumPy does."""
    rng = np.random.default_rng(seed)
    for _ in range(cases):
        volume = rng.normal(size=rng.integers(1, [9, 40, 40, 6])).astype(np.float32)
        filters = [
            Filter.cubic(side, rng.integers(1, 50))
            if rng.random() < 0.5
            else Filter.gaussian(side, 2 * rng.integers(6) + 1, rng.uniform(0.5, 2))
            for side in volume.shape[:3]
        ]
        expected = filters[2].along(2, filters[1].along(1, filters[0].along(0, volume)))
        assert np.array_equal(on_each_processor(volumes.filtered, volume, filters), expected)
        rows, share = volume.reshape(len(volume), -1), rng.random()
        expected = rows * np.float32(share) + np.roll(rows, 1, 0) * np.float32(1 - share)
        assert np.array_equal(on_each_processor(blended, rows, share), expected)


def blended(rows, share):
    tasks.blend(rows := rows.copy(), share)
    return rows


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


OTHERS = (
    compare_kept_parts,
    compare_label_maps,
    compare_png_filters,
    compare_floats,
    compare_normalising,
    compare_padding,
    compare_views,
)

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
    for other in OTHERS:
        other(options.cases, options.seed)
    for name in CASES:
        compare(name, options.cases, options.seed)
    print(json.dumps({"cases": options.cases * (len(OTHERS) + len(CASES))}))
