"""Label maps as people save them: read rightly, or refused with the argument that settles it."""

import io

import cv2
import numpy as np
import pytest
import tifffile
from helpers import batch_of
from PIL import Image

import ingest

AS_IS = ingest.Recipe([], layout="channels_last")
INDICES = (np.arange(24 * 32).reshape(24, 32) // 100 % 3).astype(np.uint8)
INDICES[:8, :8] = 2


def saved(pixels, format="PNG", orientation=None, **options):
    image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def pairs(folder, *maps, image=None):
    for number, content in enumerate(maps):
        for kind, data in ("images", image or saved(INDICES)), ("masks", content):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            (folder / kind / f"{number}.png").write_bytes(data)
    return folder


def labels(folder, recipe=AS_IS, **options):
    return batch_of(ingest.open(folder, **options), recipe)["label"]


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


@pytest.mark.parametrize("ending", [".png", ".tiff", ".ppm"])
def test_16_bit_channels_keep_their_low_byte(tmp_path, ending):
    wide = INDICES.astype(np.uint16) * 150
    file = cv2.imencode(ending, np.dstack([wide] * 3))[1].tobytes()
    assert np.array_equal(labels(pairs(tmp_path, file))[0], wide)


def test_other_ways_to_store_indices(tmp_path):
    opaque = np.dstack([INDICES] * 3 + [np.full_like(INDICES, 255)])
    files = [
        b"P5 32 24 2 " + INDICES.tobytes(),
        b"P5 32 24 1000 " + INDICES.astype(">u2").tobytes(),
        tiff(INDICES.astype(np.float32)),
        tiff(INDICES.astype(">u2"), byteorder=">"),
        cv2.imencode(".png", opaque.astype(np.uint16))[1].tobytes(),
        saved(opaque),
    ]
    assert np.array_equal(labels(pairs(tmp_path, *files)), [INDICES] * len(files))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (saved(np.dstack([0 * INDICES] * 3 + [INDICES])), "transparency"),
        (saved(np.dstack([INDICES, INDICES, 0 * INDICES])), "palette="),
        (tiff(INDICES / np.float32(2)), "floating-point"),
    ],
    ids=["alpha", "colours", "fractions"],
)
def test_what_is_no_indices_is_refused(tmp_path, file, message):
    with pytest.raises(ingest.SampleError, match=rf"masks/0\.png: .*{message}"):
        labels(pairs(tmp_path, file))
