"""Seeded programs of Pillow calls, to run with and without deferred images.

As a script, it compares the two under AddressSanitizer and UBSan.
"""

import argparse
import copy
import ctypes
import hashlib
import io
import multiprocessing
import pickle
import random
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps, ImageStat

from actors import deferred
from actors.core import library
from actors.deferred import usage
from tests.support.jpeg_fuzzing import under_sanitizers


def in_worker(function, *arguments, install=deferred.install, vectors=512):
    """The result and the usage from a forked process that is patched, as this one must never be."""
    global _job
    _job = function, arguments, install, vectors
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_run_job).result()


def _run_job():
    function, arguments, install, vectors = _job
    library.load().cpu_limit_vectors(vectors)
    install()
    return function(*arguments), usage.take()


def outcome(function, *arguments):
    """What a call gives or raises, in a form that can be compared between processes."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return seen(function(*arguments))
    except Exception as error:
        return type(error), re.sub("0x[0-9a-f]+", "", str(error))


def seen(value):
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, repr(value.info), seen(value.tobytes())
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.flags.writeable, seen(value.tobytes())
    if isinstance(value, list | tuple):
        return [*map(seen, value)]
    return hashlib.md5(value).hexdigest() if isinstance(value, bytes) else value


def jpeg(rng, largest=150):
    """Smooth in places and noisy in others, in any of Pillow's layouts."""
    size = rng.randint(1, largest), rng.randint(1, largest)
    noise = np.random.default_rng(rng.getrandbits(32))
    coarse = noise.integers(256, size=(rng.randint(1, 40), rng.randint(1, 40), 3), dtype=np.uint8)
    image = Image.fromarray(coarse).resize(size, rng.choice([0, 3]))
    exif = Image.Exif()
    exif[0x112] = rng.choice([1, 1, 2, 4, 6])
    options = {
        "quality": rng.choice([30, 75, 95, 100]),
        "subsampling": rng.randrange(3),
        "progressive": rng.random() < 0.1,
        "optimize": rng.random() < 0.3,
        "restart_marker_blocks": rng.choice([0, 0, 3]),
        "exif": exif,
    }
    image.convert(rng.choice(["RGB"] * 6 + ["L", "CMYK"])).save(
        file := io.BytesIO(), "JPEG", **options
    )
    return file.getvalue()


def damaged(rng, file):
    at, data = rng.randrange(len(file)), bytearray(file)
    match rng.randrange(5):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + rng.randint(1, 40)]
        case 2:
            data[at:at] = bytes([0xFF, rng.randrange(0xC0, 0x100)])
        case 3:
            data[at:at] = rng.randbytes(rng.randint(1, 9))
        case 4:
            data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def _size(rng):
    return rng.randint(1, 200), rng.randint(1, rng.choice([20, 200]))


def _box(rng, image):
    margin = rng.choice([0, 0, 0, 0, 5])
    left, right = sorted(rng.uniform(-margin, image.width + margin) for _ in range(2))
    top, bottom = sorted(rng.uniform(-margin, image.height + margin) for _ in range(2))
    return tuple(
        map(rng.choice([int, int, float, np.int64, np.float32]), (left, top, right, bottom))
    )


def _factor(rng):
    return rng.choice([rng.uniform(0, 2), rng.uniform(-3, 9), rng.randrange(21) / 10, 0, 1, 1e12])


def _fill(rng):
    return rng.choice(
        [None, None, 0, 77, (124, 116, 104), (124, 116, 104), (9,), (300, 0, 0), "red"]
    )


def _matrix(rng):
    amount = rng.choice([rng.uniform(-0.5, 0.5), rng.randint(-5, 5) / 10])
    shift = rng.choice([amount * 60, round(amount * 60)])
    anything = [rng.uniform(-2, 2) * scale for scale in (1, 1, 50, 1, 1, 50)]
    shears = (1, amount, 0, 0, 1, 0), (1, 0, 0, amount, 1, 0)
    shifts = (1, 0, shift, 0, 1, 0), (1, 0, 0, 0, 1, shift)
    return rng.choice(
        [*shears, *shifts, anything, (1 + amount, 0, shift, 0, 0.7, 1), (1e300, 1, 0, 1, 1, 9e9)]
    )


def _saved(image, format):
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


def _poke(access):
    access[0, 0] = 9
    return access[0, 0]


# Each takes the generator, an image and another one.
IN_THE_CORE = [
    lambda r, a, b: a.convert(r.choice(["RGB", "RGB", "L"])),
    lambda r, a, b: a.copy(),
    lambda r, a, b: a.crop(_box(r, a)),
    lambda r, a, b: a.crop(_box(r, a)).resize(_size(r), r.choice([1, 2, 3])),
    lambda r, a, b: a.resize(r.choice([_size(r), [*_size(r)], a.size]), r.choice([None, 1, 2, 3])),
    lambda r, a, b: a.resize((r.randint(1, 12), a.height), r.choice([1, 2, 3])),
    lambda r, a, b: a.transpose(r.randrange(2)),
    lambda r, a, b: a.rotate(
        r.uniform(-180, 180), r.choice([0, 2, 3]), r.random() < 0.3, fillcolor=_fill(r)
    ),
    lambda r, a, b: a.transform(
        a.size, 0, _matrix(r), resample=r.choice([0, 2, 3]), fillcolor=_fill(r)
    ),
    lambda r, a, b: a.filter(
        ImageFilter.GaussianBlur(r.choice([r.uniform(0, 2.5), r.uniform(0, 20), 0, 1]))
    ),
    lambda r, a, b: getattr(
        ImageEnhance, r.choice(["Brightness", "Contrast", "Color", "Sharpness"])
    )(a).enhance(_factor(r)),
    lambda r, a, b: Image.blend(a, b.resize(a.size), _factor(r)),
    lambda r, a, b: r.choice([ImageOps.autocontrast, ImageOps.equalize, ImageOps.invert])(a),
    lambda r, a, b: r.choice([ImageOps.solarize, ImageOps.posterize])(
        a, r.randint(1, 8) ** r.randint(1, 2)
    ),
    lambda r, a, b: a.point(
        [r.randint(r.choice([0] * 999 + [-9]), 260) for _ in range(256 * len(a.getbands()))]
    ),
    lambda r, a, b: ImageOps.exif_transpose(a),
    lambda r, a, b: r.choice([np.array, np.asarray, Image.Image.histogram])(a),
]
OTHERS = [
    lambda r, a, b: a.convert(r.choice(["HSV", "RGBA", "1", "P", "F", "YCbCr", "none"])),
    lambda r, a, b: a.resize(
        r.choice([_size(r), (0, 4), (2.0, 3), (3,)]), r.choice([0, 4, 5, 99, "2"])
    ),
    lambda r, a, b: a.resize(_size(r), 3, *r.choice([(_box(r, a),), (None, 2.0)])),
    lambda r, a, b: a.crop(r.choice([None, (5, 5, 2, 9), (0, 0, 1), [0, 0, 1, 1], (0, 0, 0, 0)])),
    lambda r, a, b: a.transpose(r.randrange(8)),
    lambda r, a, b: a.filter(
        r.choice(
            [ImageFilter.SHARPEN, ImageFilter.GaussianBlur((1, 2)), ImageFilter.GaussianBlur(-1)]
        )
    ),
    lambda r, a, b: a.point(r.choice([lambda level: level / 2, [1.5] * 768, [1] * 7])),
    lambda r, a, b: Image.blend(a, b, 0.5),
    lambda r, a, b: ImageChops.add(a, b),
    lambda r, a, b: ImageOps.expand(a, 3, _fill(r) or 0),
    lambda r, a, b: ImageOps.fit(a, _size(r)),
    lambda r, a, b: ImageOps.exif_transpose(a, in_place=True),
    lambda r, a, b: a.paste(b, (r.randint(-9, 9), 2)),
    lambda r, a, b: a.putpixel((0, 0), 3),
    lambda r, a, b: a.putalpha(9),
    lambda r, a, b: _poke(a.load()),
    lambda r, a, b: ImageDraw.Draw(a).line((0, 0, 40, 30), "blue", 3),
    lambda r, a, b: a.thumbnail(_size(r)),
    lambda r, a, b: a.draft(r.choice(["RGB", "L"]), _size(r)),
    lambda r, a, b: a.info.update(transparency=(1, 2, 3) if a.mode == "RGB" else 1),
    lambda r, a, b: r.choice([a.close, a.verify, a.__exit__])(),
    lambda r, a, b: r.choice([copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])(
        a
    ),
    lambda r, a, b: _saved(a, r.choice(["PNG", "JPEG"])),
    lambda r, a, b: (a == b, a.getextrema(), a.getbbox(), ImageStat.Stat(a).mean, a.split()),
    lambda r, a, b: (
        a.readonly,
        a.format,
        dict(a.getexif()),
        getattr(a, "fp", 0) is None,
        getattr(a, "tile", 0),
    ),
]


def cases(seeds):
    """Each seed with its file, which is made here so that both runs have the same."""
    generators = ((seed, random.Random(seed)) for seed in seeds)
    return [(seed, damaged(r, jpeg(r)) if r.random() < 0.25 else jpeg(r)) for seed, r in generators]


def run(seed, file):
    """Open the file and make some calls. Gives all that the program could have seen."""
    rng, images, log = random.Random(seed), [], []

    def call(function, *arguments):
        if isinstance(result := function(*arguments), Image.Image):
            images.append(result)
            return type(result), result.mode, result.size  # to look at its pixels would make them
        return result

    log.append(outcome(call, Image.open, io.BytesIO(file)))
    if images and images[0].width * images[0].height > 1 << 24:
        return log
    for _ in range(rng.randint(1, 9) if images else 0):
        function = rng.choice(IN_THE_CORE if rng.random() < 0.8 else OTHERS)
        image = images[-1] if rng.random() < 0.7 else rng.choice(images)
        log.append(outcome(call, function, rng, image, rng.choice(images)))
    return log + [outcome(seen, image) for image in reversed(images)]


def run_all(all_cases):
    return {seed: run(seed, file) for seed, file in all_cases}


def compare(seeds, vectors):
    """The seeds whose programs see a difference, and the usage."""
    expected = run_all(all_cases := cases(seeds))
    found, used = in_worker(run_all, all_cases, vectors=vectors)
    return [seed for seed in seeds if found[seed] != expected[seed]], used


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=3000, help="for each kind of vectors")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--core", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.core:
        print(f"Comparing with seed {options.seed}", file=sys.stderr)
        sys.exit(under_sanitizers(options.seed, ["-O1", *sorted(library.SOURCES.rglob("*.c"))]))
    sanitized = ctypes.CDLL(options.core)
    library.load = lambda: sanitized
    for turn, vectors in enumerate((512, 256, 0)):
        first = options.seed + turn * options.cases
        wrong, used = compare(range(first, first + options.cases), vectors)
        print(f"With vectors of {vectors} bits: {used}", flush=True)
        assert not wrong, f"these seeds differ: {wrong}"
