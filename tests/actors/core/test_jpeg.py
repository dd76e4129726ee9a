"""The compiled crop decoder, against libjpeg-turbo."""

import io
import json
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageOps

from actors.blocks.failures import BadSample
from actors.codecs import open_picture
from actors.codecs.transcode import rewrite
from actors.core import library, regions
from actors.operations import Crop
from tests.support.jpeg_fuzzing import SAMPLINGS, any_crop
from tests.support.processes import REPOSITORY, run

NOISE = np.random.default_rng(0).integers(0, 256, (96, 80, 3), np.uint8)


@pytest.fixture(params=[512, 256, 0], ids=["AVX-512", "AVX2", "portable"])
def core(request):
    core = library.load()
    assert core, library.why_not()
    core.cpu_limit_vectors(request.param)
    yield core
    core.cpu_limit_vectors(512)


def encode(pixels, sampling=0x221111, quality=90, restarts=0):
    flags = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling, cv2.IMWRITE_JPEG_QUALITY, quality]
    flags += [cv2.IMWRITE_JPEG_RST_INTERVAL, restarts]
    return bytearray(cv2.imencode(".jpg", pixels, flags)[1])


def part(pixels, crop):
    return pixels[crop.top :, crop.left :][: crop.height, : crop.width]


def assert_taken_and_exact(file, crops):
    expected, rng = simplejpeg.decode_jpeg(file), random.Random(len(file))
    sides = expected.shape[:2]
    assert regions.check(file) is regions.Status.OK
    for crop in (Crop(0, 0, *sides), *(any_crop(rng, *sides) for _ in range(crops))):
        assert np.array_equal(regions.decode(file, crop), part(expected, crop)), (sides, crop)


def test_photographs_and_their_tiled_copies(core, data):
    paths = sorted([*data.glob("imagenet/*/*/*"), *data.glob("coco/**/*.jpg")])
    assert len(paths) == 183
    for path in paths:
        assert_taken_and_exact(path.read_bytes(), 2)
    for path in paths[::8]:
        tiled, _ = rewrite(path.read_bytes(), None, shutil.which("jpegtran"), None)
        assert_taken_and_exact(tiled, 8)


def test_odd_files_are_exact_or_declined(core, data):
    taken = set()
    for path in (data / "odd/jpeg").iterdir():
        if regions.decode(file := path.read_bytes(), Crop(0, 0, 1, 1)) is not None:
            assert_taken_and_exact(file, 5)
            taken.add(path.name)
    assert {"hopper_gray.jpg", "hopper_16bit_qtables.jpg", "testorig.jpg"} <= taken
    assert not {"cymk.jpg", "monkey12.jpg", "progressive_420_cat.jpg", "testimgari.jpg"} & taken


@pytest.mark.parametrize("restarts", [0, 1, 3])
@pytest.mark.parametrize("sampling", [*SAMPLINGS, "grey"])
def test_every_size_around_the_edges_of_a_unit(core, sampling, restarts):
    pixels, sampling = (NOISE[..., 0], SAMPLINGS[0]) if sampling == "grey" else (NOISE, sampling)
    for height in (1, 2, 3, 8, 15, 16, 17, 18, 33):
        for width in (*range(5, 20), 31, 32, 33, 34, 65, 80):
            assert_taken_and_exact(encode(pixels[:height, :width], sampling, 90, restarts), 2)


@pytest.mark.parametrize("restarts", [0, 7, 5000])
def test_a_scan_that_takes_the_lanes_several_rounds(core, restarts):
    """Its flat half has many blocks in few bits, and repeats so that no lane falls into step."""
    pixels = np.tile(NOISE, (14, 20, 1))
    pixels[300:1000] = 255
    file = encode(pixels, restarts=restarts)
    assert_taken_and_exact(file, 1)
    at = file.index(b"\1", len(file) * 9 // 10)
    file[at + 1 : at + 1] = b"\xff\0" * 8  # no code is all ones
    assert regions.decode(file, Crop(0, 0, 8, 8)) is None


@pytest.mark.parametrize("quality", [1, 50, 100])
def test_the_largest_coefficients_that_pixels_give(core, quality):
    for side in (1, 2, 4, 8):
        pixels = (NOISE // 128 * 255).repeat(side, 0).repeat(side, 1)[:96, :80]
        for image in (pixels, pixels[..., 0]):
            assert_taken_and_exact(encode(image, SAMPLINGS[0], quality), 2)


def test_coefficients_that_would_overflow_are_left_to_the_library(core):
    file, crop = encode(NOISE, quality=100), Crop(0, 0, 96, 80)
    steps = file.index(b"\xff\xdb") + 5
    file[steps : steps + 64] = b"\xff" * 64
    assert regions.decode(file, crop) is None
    assert np.array_equal(open_picture(file, exif=True).decode(crop), simplejpeg.decode_jpeg(file))


def test_data_that_ends_beside_or_just_below_the_crop_is_refused(core):
    file = encode(NOISE[..., 0])
    rows = len(encode(NOISE[:48, :, 0]))  # the same bytes, as far as they go
    for size, height in ((rows - 20, 48), (rows + 20, 45)):
        with pytest.raises(BadSample, match="premature end"):
            open_picture(file[:size] + b"\xff\xd9", exif=True).decode(Crop(0, 0, height, 8))


@pytest.mark.parametrize("area", [(-1, 0, 2, 2), (0, -1, 2, 2), (95, 0, 2, 2), (0, 79, 2, 2)])
def test_a_crop_beyond_the_image_is_declined(core, area):
    assert regions.decode(encode(NOISE), Crop(*area)) is None


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_decodes_in_the_core_whichever_way_it_is_turned(orientation, monkeypatch):
    exif, crop = Image.Exif(), Crop(5, 30, 60, 41)
    exif[0x0112] = orientation
    Image.fromarray(NOISE).save(file := io.BytesIO(), "JPEG", exif=exif)
    monkeypatch.delattr(simplejpeg, "decode_jpeg")
    pixels = open_picture(bytearray(file.getvalue()), exif=True).decode(crop)
    assert np.array_equal(pixels, part(np.array(ImageOps.exif_transpose(Image.open(file))), crop))


def test_threads_do_not_share_a_decoder(data):
    files = [path.read_bytes() for path in data.glob("imagenet/val/*/*")]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(assert_taken_and_exact, files, [3] * len(files)))


def test_the_core_can_be_turned_off(monkeypatch):
    monkeypatch.setenv(library.VARIABLE, "0")
    assert regions.decode(encode(NOISE), Crop(0, 0, 8, 8)) is None
    assert "INGEST_CORE=0" in library.why_not()


def test_a_build_of_other_sources_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "SOURCES", shutil.copytree(library.SOURCES, tmp_path / "core"))
    assert library.path().exists()
    with open(tmp_path / "core/jpeg.h", "a") as header:
        header.write("\n")
    assert not library.path().exists()


@pytest.mark.slow
def test_damaged_files_under_sanitizers(data):
    script, folders = (
        REPOSITORY / "tests/support/jpeg_fuzzing.py",
        [data / "imagenet", data / "odd/jpeg"],
    )
    done = run(sys.executable, script, *folders, "--seed", 0, "--cases", 15_000)
    counts = json.loads(done.stdout)
    assert counts["whole"] > 1300 and counts["damaged and taken"] > 2500
