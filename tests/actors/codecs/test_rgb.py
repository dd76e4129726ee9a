"""Transparency and deep pixels arrive as a person sees them, or are refused."""

import io
import struct
import threading
import warnings
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFile, PngImagePlugin

import ingest
from actors.codecs import open_picture
from actors.codecs.transcode import rewrite
from ingest import transforms as T
from tests.support.helpers import SMALL, decode_bytes

RGBA = np.random.default_rng(0).integers(0, 256, (24, 32, 4), np.uint8)
STORED = ingest.Recipe([], pixels="stored")
RAMP = np.linspace(0, 1, 48 * 64).reshape(48, 64)


def saved(image, format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def png(values, bits=16, **chunks):
    """Of H,W,C values, with further chunks by name."""

    def chunk(kind, data):
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    height, width, channels = values.shape
    each = np.unpackbits(values.astype(">u2")[..., None].view(np.uint8), axis=-1)[..., -bits:]
    rows = b"".join(b"\0" + np.packbits(row).tobytes() for row in each)
    header = struct.pack(">IIBBxxx", width, height, bits, [0, 4, 2, 6][channels - 1])
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(k.encode(), v) for k, v in chunks.items())


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values.squeeze(), **options)
    return file.getvalue()


def ramp(bits, channels=1):
    return np.dstack([np.round(RAMP * (2**bits - 1))] * channels).astype(np.uint16)


def on_white(rgba):
    rgba = np.asarray(rgba, float)
    return 255 - (255 - rgba[..., :-1]) * rgba[..., -1:] / 255


def assert_close(file, expected, within=0.5):
    assert np.abs(decode_bytes(file) - expected).max() <= within


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *(("PNG", mode) for mode in ("RGBA", "LA", "P")),
        *((format, "RGBA") for format in ("WEBP", "GIF", "TIFF", "AVIF", "JPEG2000")),
        ("TIFF", "LA"),
    ],
)
def test_transparency_lies_over_white(format, mode):
    file = saved(Image.fromarray(RGBA * (RGBA[..., 3:] > 99)).convert(mode), format)
    stored = np.array(Image.open(io.BytesIO(file)).convert("RGBA"))
    assert stored[..., 3].min() < 9
    assert_close(file, on_white(stored))
    assert np.array_equal(decode_bytes(file, STORED)[..., -1], stored[..., 3])
    assert not open_picture(file, exif=True).equals_pillow


@pytest.mark.parametrize("channels", [2, 4])
def test_alpha_of_sixteen_bits(channels):
    values = RGBA[..., :channels]
    assert_close(png(values.astype(np.uint16) * 257), on_white(values))


@pytest.mark.parametrize(("bits", "channels"), [(2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)])
def test_a_colour_key_is_transparent(bits, channels):
    values = ramp(bits, channels)
    key = values[20, 7]
    values[0, 0] = key ^ 1
    expected = np.where(values == key, 255, values / (2**bits - 1) * 255)
    assert_close(png(values, bits, tRNS=key.astype(">u2").tobytes()), expected)


def test_white_ink_is_refused_whichever_crop_is_drawn():
    pixels = np.full_like(RGBA, 255)
    pixels[2:, :, 3] = 0
    for key in range(5):
        with pytest.raises(ingest.SampleError, match="pixels='stored'"):
            decode_bytes(saved(pixels), SMALL, key)
    pixels[0, 0, :3] = 0
    assert decode_bytes(saved(pixels), SMALL).max() == 255
    assert decode_bytes(saved(0 * pixels)).min() == 255


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
@pytest.mark.parametrize("channels", [1, 3])
def test_few_bits_of_sixteen_are_scaled_as_stated_or_refused(bits, channels):
    values, most = ramp(bits, channels), 2**bits - 1
    for unstated in (png(values), tiff(values)):
        with pytest.raises(ingest.SampleError, match=f"0 to {most} of 65535.*pixels='stored'"):
            decode_bytes(unstated, SMALL)
        assert np.array_equal(decode_bytes(unstated, STORED), values)
        assert rewrite(unstated, None, None, None)[0] == unstated
    depth = bytes([bits] * channels)
    for darker in (values, values // 3):  # each keeps its own brightness
        expected = darker / most * 255
        assert_close(png(darker, sBIT=depth), expected)
        assert_close(tiff(darker, extratags=[(281, "H", 1, most)]), expected)
        assert_close(png(np.round(darker / most * 65535), sBIT=depth), expected, 0.51)
        assert_close(png(darker << (16 - bits), sBIT=depth), expected, 1.5)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_ppm_is_scaled_by_its_maximum(channels):
    header = b"P5" if channels == 1 else b"P6"
    values = ramp(10, channels)
    assert_close(header + b" 64 48 4095 " + values.astype(">u2").tobytes(), values / 4095 * 255, 1)


@pytest.mark.parametrize(
    "file",
    [
        png(np.where(RAMP[..., None] > 0.99, 65535, ramp(12))),
        png(ramp(12) + 32768),
        png(ramp(1)),
        tiff(ramp(12).astype(np.int32)),
        tiff(ramp(12).astype(np.int16) - 1024),
        tiff(ramp(16).astype(np.uint32) << 8),
        tiff(ramp(12), extratags=[(281, "H", 1, 4100)]),
        tiff(RAMP.astype(np.float32)),
        tiff(RAMP),
    ],
    ids=["text", "offset", "binary", "int32", "int16", "uint32", "own maximum", "float", "double"],
)
def test_other_pictures_that_eight_bits_would_destroy(file):
    with pytest.raises(ingest.SampleError, match="pixels='stored'"):
        decode_bytes(file)
    assert np.ptp(decode_bytes(file, STORED))


def test_sixteen_bits_that_lose_no_picture_pass():
    for values in (ramp(16), ramp(15), ramp(16, 3), 0 * ramp(16), 257 * ramp(4)):
        assert_close(png(values), values / 257, 1)
    assert_close(tiff(ramp(16), photometric="miniswhite"), 255 - ramp(16) / 257)


def test_opencv_keeps_its_threads_in_the_users_process_and_rounds_alike(source):
    seen, before = set(), cv2.getNumThreads()
    note = T.Map(lambda sample, rng: seen.add(cv2.getNumThreads()) or sample)
    steps = [T.Resize((401, 533), "bicubic", antialias=False), T.RandomRotation(20, "bilinear")]
    recipe = ingest.Recipe([*steps, T.Map(lambda sample, rng: sample), *steps, note])
    try:
        images = [cv2.setNumThreads(n) or recipe(source[0])["image"] for n in (1, 2, 7)]
    finally:
        cv2.setNumThreads(before)
    assert seen == {1, 2, 7} and all(np.array_equal(images[0], image) for image in images)


def test_pillows_settings_and_warnings_stay_the_users(monkeypatch):
    def settings():
        limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
        return *limits, ImageFile.LOAD_TRUNCATED_IMAGES, *warnings.filters

    def watch():
        while not done.wait(0.0001):
            seen.add(settings())

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    file = saved(np.tile(RGBA, (20, 20, 1)))
    bad_exif = saved(RGBA[..., :3], "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\x05\0")
    with warnings.catch_warnings(record=True, action="always") as warned:
        seen, done, watcher = {settings()}, threading.Event(), threading.Thread(target=watch)
        watcher.start()
        try:
            for one in (file, bad_exif) * 5:
                decode_bytes(one)
        finally:
            done.set()
            watcher.join()
    assert len(seen) == 1 and not warned
