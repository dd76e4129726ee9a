import csv
import gc
import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

import ingest
from actors.codecs import open_picture
from actors.core import library
from actors.operations import Crop
from tests.support.helpers import SMALL, decode_bytes, render

AS_IS = ingest.Recipe([], layout="channels_last")
NOISE = np.random.default_rng(0).integers(0, 256, (96, 80, 3), np.uint8)


@pytest.fixture(params=["1", "0"], ids=["core", "library"], autouse=True)
def decoder(request, monkeypatch):
    """Everything here holds with and without the compiled core."""
    monkeypatch.setenv(library.VARIABLE, request.param)


def encode(pixels, format, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def pillow_reference(path):
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I;16"):
        return np.dstack([np.round(np.asarray(image) / 257)] * 3)
    rgba = np.asarray(image.convert("RGBA"), float)
    return np.round(255 - (255 - rgba[..., :3]) * rgba[..., 3:] / 255)


@pytest.mark.filterwarnings("ignore:Palette images")
def test_every_odd_file_equals_pillow_or_is_refused_by_name(data):
    with open(data / "odd/INDEX.tsv") as index:
        opens = {
            str(data / "odd" / row[0]): row[-1] == "ok"
            for row in list(csv.reader(index, "excel-tab"))[1:]
        }
    source = ingest.open(data / "odd")
    assert {source.name(i) for i in range(len(source))} == set(opens)
    for i, name in enumerate(map(source.name, range(len(source)))):
        if opens[name] and "tiff/16bit." not in name:  # those have 10 bits, and do not say so
            # Pillow cuts off the low bytes of colours, which we round if a depth is stated.
            error = np.abs(render(source, AS_IS, [i])[0] - pillow_reference(name)).max()
            assert error <= name.endswith("cs3n2c16.png"), name
        else:
            with pytest.raises(ingest.SampleError) as caught:
                render(source, AS_IS, [i])
            assert caught.value.name == name


def test_any_crop_equals_that_part_of_a_full_decode(data):
    files = [path.read_bytes() for path in (data / "imagenet/val").glob("*/*")]
    files += [p.read_bytes() for p in (data / "odd/jpeg").glob("*.jpg") if p.stem[-2:] != "12"]
    for sampling in (0x111111, 0x121111, 0x211111, 0x221111, 0x411111):
        for height, width in ((96, 80), (33, 17), (50, 35), (3, 3), (1, 70)):
            flags = cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling
            files.append(cv2.imencode(".jpg", NOISE[:height, :width], flags)[1].tobytes())
    rng = np.random.default_rng(0)
    for number, file in enumerate(files):
        reference = pillow_reference(io.BytesIO(file))
        picture = open_picture(bytearray(file), exif=True)
        for _ in range(40):
            top, left = rng.integers(0, reference.shape[:2]).tolist()
            sides = rng.integers(0, [picture.height - top, picture.width - left]) + 1
            crop = Crop(top, left, *sides.tolist())
            expected = reference[top : top + crop.height, left : left + crop.width]
            assert np.array_equal(picture.decode(crop), expected), (number, crop)


def test_a_block_leaves_no_memory_to_the_garbage_collector(source):
    render(source, SMALL)
    gc.collect()
    gc.disable()
    try:
        render(source, SMALL)
        assert gc.collect() == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_unless_switched_off(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = encode(NOISE, format, exif=exif)
    assert np.array_equal(decode_bytes(file), pillow_reference(io.BytesIO(file)))
    stored = pillow_reference(io.BytesIO(encode(NOISE, format)))
    assert np.array_equal(decode_bytes(file, ingest.Recipe([], exif=False)), stored)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_a_cut_file_is_refused_whichever_crop_is_drawn(format, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as some libraries set it
    file = encode(NOISE, format)
    for key in range(40):
        with pytest.raises(ingest.SampleError):
            decode_bytes(file[: len(file) * (key + 1) // 44], SMALL, key)


def test_a_thumbnails_end_marker_does_not_hide_a_cut():
    file = encode(NOISE, "JPEG", comment=encode(NOISE[:8, :8], "JPEG"))
    with pytest.raises(ingest.SampleError, match="no end marker"):
        decode_bytes(file[:-200], SMALL)


@pytest.mark.parametrize("progressive", [False, True])
def test_missing_data_is_not_filled_in(progressive):
    file = encode(NOISE, "JPEG", progressive=progressive)
    with pytest.raises(ingest.SampleError, match="premature end"):
        decode_bytes(file[: len(file) // 2] + b"\xff\xd9")


def test_harmless_extra_bytes_load():
    file = encode(NOISE, "JPEG")
    scan = file.index(b"\xff\xda")
    for odd in (
        file + b"trailer",
        file[:scan] + b"\0\0\xff" + file[scan:],
        file[:-2] + bytes(40) + file[-2:],
        file[: scan + 11] + bytes(3) + file[scan + 14 :],  # as some phones end the scan's header
    ):
        for key in range(5):
            assert np.array_equal(decode_bytes(odd, SMALL, key), decode_bytes(file, SMALL, key))


@pytest.mark.parametrize("side", [14_200, 60_000])
def test_over_200_megapixels_is_refused_from_the_header(side):
    jpeg = bytearray(encode(NOISE, "JPEG"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, side, side)
    png = bytearray(encode(NOISE, "PNG"))
    struct.pack_into(">II", png, 16, side, side)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    for file in (jpeg, png):
        with pytest.raises(ingest.SampleError, match="200 megapixels"):
            decode_bytes(bytes(file))


def test_a_strip_that_would_be_resized_past_the_limit_is_refused():
    strip = encode(np.zeros((1, 60_000, 3), np.uint8), "PNG")
    with pytest.raises(ingest.SampleError, match="200 megapixels"):
        decode_bytes(strip, ingest.recipes.imagenet(train=False, keep_aspect=True))


def test_float_pixels_are_refused():
    with pytest.raises(ingest.SampleError, match="floating-point"):
        decode_bytes(encode(np.ones((4, 4), np.float32), "TIFF"))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "TIFF"])
def test_damaged_files_give_pixels_or_a_sample_error(format):
    file = encode(NOISE[:24, :24], format)
    rng = np.random.default_rng(1)
    for key in range(300):
        damaged = np.frombuffer(file, np.uint8).copy()
        damaged[rng.integers(0, len(file), 2)] = rng.integers(0, 256, 2)
        try:
            assert decode_bytes(damaged.tobytes(), SMALL, key).shape == (16, 16, 3)
        except ingest.SampleError as error:
            assert error.reason
