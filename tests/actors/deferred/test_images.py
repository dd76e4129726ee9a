"""Deferred images give what Pillow gives. Pillow in this process is the reference."""

import io
import random

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFile, ImageFilter, ImageOps

from actors.deferred import kernels, methods
from tests.actors.deferred import chains
from tests.actors.deferred.chains import in_worker, outcome


def photo(**options):
    noise = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((300, 200)).save(
        file := io.BytesIO(), **{"format": "JPEG"} | options
    )
    return file.getvalue()


def trained_on(file):
    with Image.open(file) as opened:
        image = ImageOps.exif_transpose(opened).convert("RGB")
    image = image.crop((image.width // 5, image.height // 3, image.width, image.height))
    return image.resize((56, 48)).transpose(Image.Transpose.FLIP_LEFT_RIGHT)


@pytest.mark.parametrize("vectors", [512, 256, 0])
def test_any_chain_of_calls_sees_what_it_sees_with_pillow(vectors):
    wrong, used = chains.compare(range(vectors, vectors + 150), vectors)
    assert not wrong
    assert used.deferred > 75
    assert not [step for step in used.steps if "rounds" in step]


@pytest.mark.slow
def test_thousands_of_chains():
    assert not chains.compare(range(1000, 9000), 512)[0]


@pytest.mark.parametrize(
    "folder",
    [
        "odd",
        *(pytest.param(f, marks=pytest.mark.slow) for f in ("imagenet", "coco", "yolo", "ade20k")),
    ],
)
def test_every_real_file_gives_pillows_bytes_or_its_error(data, folder):
    def everything():
        files = sorted(path for path in (data / folder).rglob("*") if path.is_file())
        return [(outcome(trained_on, path), outcome(Image.open, path)) for path in files]

    found, used = in_worker(everything)
    assert found == everything()
    assert used.deferred > 20


def test_the_usual_steps_all_stay_in_the_core():
    def steps():
        image = trained_on(io.BytesIO(photo())).rotate(10, Image.Resampling.BICUBIC)
        for name in ("Brightness", "Contrast", "Color", "Sharpness"):
            image = getattr(ImageEnhance, name)(image).enhance(1.3)
        return outcome(np.array, ImageOps.equalize(image.filter(ImageFilter.GaussianBlur(1.2))))

    found, used = in_worker(steps)
    assert found == steps()
    assert (used.deferred, used.files, used.steps) == (1, {}, {})


def decoded_areas(views_of_each):
    areas, decode = [], kernels.decode
    trained_on(io.BytesIO(photo())).tobytes()  # so that the kernels have been checked
    kernels.decode = lambda *call: areas.append((call[3].width, call[3].height)) or decode(*call)
    for views in views_of_each:
        image = Image.open(io.BytesIO(photo())).convert("RGB")
        for view in range(views):
            image.crop((10 * view, 0, 10 * view + 50, 40)).tobytes()
    return areas


def test_one_view_decodes_only_its_crop_and_none_decodes_nothing():
    assert in_worker(decoded_areas, [1, 0, 1])[0] == [(50, 40), (50, 40)]


def test_several_views_share_one_decode_from_the_second_file_on():
    whole = 300, 200
    assert in_worker(decoded_areas, [5, 5, 5, 1, 1])[0] == [(50, 40), *[whole] * 4, (50, 40)]


@pytest.mark.parametrize("tolerates", [False, True])
def test_a_cut_file_fails_where_it_does_with_pillow(monkeypatch, tolerates):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", tolerates)

    def converted():
        return outcome(lambda: Image.open(io.BytesIO(photo()[:-900])).convert("RGB").size)

    assert in_worker(converted)[0] == converted()
    assert (converted() == [300, 200]) == tolerates


def test_wrong_codes_give_what_libjpeg_makes_of_them():
    files = []
    for rng in map(random.Random, range(60)):
        file = bytearray(photo(restart_marker_rows=rng.randrange(2)))
        file[rng.randrange(700, len(file) - 2)] = rng.randrange(255)
        files.append(bytes(file))

    def everything():
        return [outcome(trained_on, io.BytesIO(file)) for file in files]

    found, used = in_worker(everything)
    assert found == everything()
    assert used.deferred > 50


def test_a_file_that_changes_after_loading_does_not_change_the_image(tmp_path):
    def loaded():
        (path := tmp_path / "a.jpg").write_bytes(photo())
        image = Image.open(path).convert("RGB")
        path.write_bytes(b"")
        return outcome(np.array, image)

    assert in_worker(loaded)[0] == loaded()


def test_a_long_chain_of_waiting_steps_does_not_exhaust_the_stack():
    def flipped():
        image = trained_on(io.BytesIO(photo()))
        for turn in range(1001):
            image = image.transpose(turn % 2)
        return outcome(np.array, image)

    assert in_worker(flipped)[0] == flipped()


def test_pillow_runs_where_a_kernel_does_not_agree(monkeypatch):
    monkeypatch.setitem(methods.REACHES, Image.Resampling.BICUBIC, 1)
    found, used = in_worker(outcome, trained_on, io.BytesIO(photo()))
    assert found == outcome(trained_on, io.BytesIO(photo()))
    assert "resize, which this version rounds another way" in used.steps


def test_a_method_that_the_script_has_replaced_stays(monkeypatch):
    monkeypatch.setattr(Image.Image, "resize", lambda self, size: self.crop((0, 0, *size)))
    found, _ = in_worker(outcome, trained_on, io.BytesIO(photo()))
    assert found == outcome(trained_on, io.BytesIO(photo()))


def test_the_usage_names_what_was_left_to_pillow():
    def opened():
        for options in ({}, {}, {"progressive": True}, {"format": "PNG"}):
            Image.open(io.BytesIO(photo(**options))).getpixel((0, 0))

    assert str(in_worker(opened)[1]) == (
        "2 of 4 images (50%) went through the core. The others were a progressive JPEG (1), "
        "in PNG format (1). Pillow took over in Image.getpixel (2)."
    )


@pytest.mark.slow
@pytest.mark.parametrize("vectors", [512, 256, 0])
def test_the_hue_of_every_colour_and_every_shift_of_every_saturation(vectors):
    def turned(pixels, shift):
        hue, *others = Image.fromarray(pixels).convert("HSV").split()
        hue = hue.point([(level + shift) % 256 for level in range(256)])
        return outcome(Image.merge("HSV", [hue, *others]).convert, "RGB")

    def ours():
        return [
            outcome(methods.turn_hue, Image.fromarray(pixels), shift) for pixels, shift in cases
        ]

    colours = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[..., :3]
    pairs = np.indices((256, 256), np.uint8)[[0, 1, 1]].transpose(1, 2, 0)
    cases = [(colours, 0), *((pairs, shift) for shift in range(256))]
    assert in_worker(ours, vectors=vectors)[0] == [turned(*case) for case in cases]
