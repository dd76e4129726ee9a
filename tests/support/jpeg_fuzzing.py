"""Feeds damaged JPEGs to the compiled core under AddressSanitizer and UBSan.

Whatever the core accepts, in AVX-512, AVX2 and portable C alike, ingest without the core must
accept too, with the same pixels.

Usage: `python -m tests.support.jpeg_fuzzing --seconds 600 [--seed N] [FOLDER ...]`.
"""

import argparse
import ctypes
import io
import itertools
import json
import os
import random
import re
import runpy
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from actors.blocks.failures import BadSample
from actors.codecs import open_picture
from actors.codecs.exif import swaps_axes, turn_upright
from actors.core import library, regions
from actors.operations import Crop

SAMPLINGS = 0x111111, 0x121111, 0x211111, 0x221111, 0x411111
SANITIZE = ["-O2", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
MARKERS = 0x00, 0x01, 0xC0, 0xC2, 0xC4, 0xD0, 0xD1, 0xD7, 0xD8, 0xD9, 0xDA, 0xDC, 0xDD, 0xFE, 0xFF
LARGEST_FILE, MOST_PIXELS = 300_000, 1 << 21


def picture(rng, photos):
    """Part of a photograph, noise, or black and white, whose coefficients are the largest."""
    most = rng.choice([8, 40, 40, 100, 100, 240])
    height, width = rng.randint(1, most), rng.randint(1, most)
    if photos and rng.random() < 0.6:
        photo = rng.choice(photos)
        top, left = (rng.randrange(side) // 2 for side in photo.shape[:2])
        return np.ascontiguousarray(photo[top:, left:][:height, :width])
    noise = np.frombuffer(rng.randbytes(height * width * 3), np.uint8).reshape(height, width, 3)
    stretched = noise.repeat(rng.choice([1, 3, 8]), 0).repeat(rng.choice([1, 3, 8]), 1)
    pixels = np.ascontiguousarray(stretched[:height, :width])
    return rng.choice([pixels, pixels // 128 * 255, pixels // 32])


def encoded(rng, pixels):
    flags = {
        cv2.IMWRITE_JPEG_QUALITY: rng.choice([1, 30, 75, 90, 96, 100]),
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR: rng.choice(SAMPLINGS),
        cv2.IMWRITE_JPEG_OPTIMIZE: rng.randrange(2),
        cv2.IMWRITE_JPEG_RST_INTERVAL: rng.choice([0, 0, 0, 0, 1, 2, 3, 7]),
    }
    pixels = pixels[..., 0] if rng.random() < 0.15 else pixels
    return cv2.imencode(".jpg", pixels, list(itertools.chain(*flags.items())))[1].tobytes()


def any_crop(rng, height, width):
    top, left = (rng.choice([0, rng.randrange(side)]) for side in (height, width))
    sides = (
        rng.choice([most, rng.randint(1, most), 1 + rng.randrange(most) // 4])
        for most in (height - top, width - left)
    )
    return Crop(top, left, *sides)


def place_in(rng, data, marker, start, stop):
    """Somewhere in one of the segments with this marker."""
    found = [match.start() for match in re.finditer(b"\xff" + marker, data)] or [0]
    return min(rng.choice(found) + rng.randrange(start, stop), len(data) - 1)


def damage(rng, data):
    scan = min(max(data.rfind(b"\xff\xda"), 0) + 14, len(data) - 1)
    in_header, in_scan = rng.randint(0, scan), rng.randrange(scan, len(data))
    at = rng.choice([in_header, in_scan, in_scan])
    match rng.randrange(14):
        case 0 | 1:
            data[at] ^= 1 << rng.randrange(8)
        case 2:
            data[at] = rng.choice([0, 1, 0x7F, 0xFF, rng.randrange(256)])
        case 3:
            del data[at : at + rng.choice([1, 2, 30])]
        case 4:
            data[at:at] = rng.choice([rng.randbytes(3), bytes(9), b"\xff\0" * 4, data[at:][:60]])
        case 5:
            data[at : at + rng.choice([0, 2])] = 0xFF, rng.choice(MARKERS)
        case 6:
            data[rng.choice([at, len(data) - 3]) :] = rng.choice([b"", b"\xff", b"\xff\xd9"])
        case 7:  # sizes, sampling factors and ids
            data[place_in(rng, data, b"\xc0", 4, 19)] = rng.choice([0, 1, 2, 9, 0x12, 0x21, 0x22])
        case 8:  # coefficients out of all range
            at = place_in(rng, data, b"\xdb", 5, 69)
            for index in range(at, min(at + rng.choice([1, 1, 8]), len(data))):
                data[index] = rng.choice([0, 255, min(255, 3 * data[index])])
        case 9:  # another run of zeros with the same number of bits
            data[place_in(rng, data, b"\xc4", 21, 60)] ^= rng.randrange(16) << 4
        case 10:  # codes of other lengths
            first, second = (place_in(rng, data, b"\xc4", 5, 21) for _ in range(2))
            data[first], data[second] = data[second], data[first]
        case 11:
            data[place_in(rng, data, rng.choice([b"\xda", b"\xdd"]), 2, 14)] = rng.randrange(20)
        case 12:  # segments that decide the colour space, or that libjpeg-turbo warns of
            marker, body = rng.choice(
                [(0xEE, b"Adobe\0d\0\0\0\0"), (0xE2, b"ICC_PROFILE\0"), (0xE0, b"JFIF\0")]
            )
            body += bytes(rng.choices([0, 1, 1, 2], k=rng.choice([1, 3, 9])))
            data[2 : rng.choice([2, 20])] = bytes([0xFF, marker, 0, len(body) + 2]) + body
        case 13:
            data[at : at + 300] = bytes(len(data[at : at + 300]))


def size_of(data):
    """Also of a file that ingest would refuse before the core sees it."""
    at = max(data.rfind(b"\xff\xc0", 0, max(data.rfind(b"\xff\xda"), 0)), 0)
    return [max(int.from_bytes(data[at + i : at + i + 2]), 1) for i in (5, 7)]


def stated_size(data):
    with suppress(BadSample):
        picture = open_picture(memoryview(bytes(data)), exif=False)
        return [picture.height, picture.width]


def upright_crop(crop, height, width, orientation):
    if swaps_axes(orientation):
        crop, height, width = Crop(crop.left, crop.top, crop.width, crop.height), width, height
    top = height - crop.top - crop.height if orientation in (3, 4, 7, 8) else crop.top
    left = width - crop.left - crop.width if orientation in (2, 3, 6, 7) else crop.left
    return Crop(top, left, crop.height, crop.width)


def check(core, decoder, data, crop):
    """Whether the core decoded it."""
    results = []
    for bits in (0, 256, 512):
        core.cpu_limit_vectors(bits)
        # A buffer of the exact size, so that the sanitizer sees any byte too many.
        results.append(decoder.decode(np.array(data, np.uint8), crop))
    assert all(np.array_equal(results[0], other) for other in results[1:]), "the vectors differ"
    # As of a pack, of which only the crop's restart intervals are walked.
    orientation = 1 + (len(data) + crop.left) % 8
    upright = upright_crop(crop, *size_of(data), orientation)
    turned = decoder.decode(np.array(data, np.uint8), upright, True, orientation)
    if results[0] is not None and size_of(data) == stated_size(data):
        assert np.array_equal(turned, turn_upright(results[0], orientation)), orientation
    is_sound = decoder.check(np.array(data, np.uint8)) is regions.Status.OK
    if results[0] is None and not is_sound:
        return False
    assert is_sound, "the walk refuses a file that the core decodes"
    try:
        expected = open_picture(memoryview(bytes(data)), exif=False).decode(crop)
    except BadSample as error:
        if "all zeros" in str(error):  # which is found before the core sees a file
            return False
        raise AssertionError("the core took a file that is refused without it") from error
    if results[0] is None:
        return False
    assert np.array_equal(results[0], expected), "the pixels are not libjpeg-turbo's"
    return True


def fuzz(options):
    core, rng, counts = ctypes.CDLL(options.core), random.Random(options.seed), Counter()
    decoder = regions.RegionDecoder(core)
    paths = sorted(
        p for f in options.folders for p in f.rglob("*") if p.suffix.lower()[:3] == ".jp"
    )
    files = [path.read_bytes() for path in paths if path.stat().st_size < LARGEST_FILE]
    photos = [f for f in files if b"\xff\xc0" in f and len(f) > 80_000][:12]
    photos = [np.array(Image.open(io.BytesIO(file)).convert("RGB")) for file in photos]
    deadline = time.monotonic() + options.seconds
    while counts["cases"] < options.cases and time.monotonic() < deadline:
        is_real = files and rng.random() < 0.02
        original = rng.choice(files) if is_real else encoded(rng, picture(rng, photos))
        for changes in (0, 1, 1, 1, 1, 1, 2, 2, 3, 6):
            data = bytearray(original)
            for _ in range(changes):
                if len(data) > 4:
                    damage(rng, data)
            height, width = size_of(data)
            crop = any_crop(rng, min(height, MOST_PIXELS // width), width)
            try:
                is_taken = check(core, decoder, data, crop)
            except AssertionError as error:
                with tempfile.NamedTemporaryFile(suffix=".jpg", delete=False) as kept:
                    kept.write(data)
                error.add_note(f"{crop} of {kept.name}")
                raise
            counts.update(["cases", *["damaged and taken" if changes else "whole"] * is_taken])
    print(json.dumps({"seed": options.seed, **counts}))


def under_sanitizers(seed, sources):
    """Builds these files with them, and runs this script again with their runtime loaded first."""
    flags = runpy.run_path(str(Path(__file__).parents[2] / "hatch_build.py"))["FLAGS"]
    runtimes = (
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    )
    environment = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=16",  # Python itself leaks
        library.VARIABLE: "0",
    }
    with tempfile.TemporaryDirectory() as folder:
        core = Path(folder, "core.so")
        command = ["gcc", *flags, *SANITIZE, "-shared", "-fPIC", *sources, "-o", core]
        subprocess.run(command, check=True)
        command = [sys.executable, *sys.argv, "--seed", str(seed), "--core", core]
        return subprocess.run(command, env=os.environ | environment).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="of JPEG files to start from")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--cases", type=float, default=float("inf"))
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--core", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.core:
        fuzz(options)
    else:
        print(f"Fuzzing with seed {options.seed}", file=sys.stderr)
        decoder = [library.SOURCES / "cpu.c", *sorted(library.SOURCES.glob("jpeg/*.c"))]
        sys.exit(under_sanitizers(options.seed, decoder))
