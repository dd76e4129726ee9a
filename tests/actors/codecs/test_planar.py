"""TIFFs with a plane for each sample give the pixels of their interleaved twins."""

import io

import numpy as np
import pytest
import tifffile

from actors.blocks.failures import BadSample
from actors.codecs.strict import decode_strictly


def tiff(planes, planar="separate", **options):
    pixels = planes if planar == "separate" else planes.transpose(1, 2, 0)
    tifffile.imwrite(file := io.BytesIO(), pixels, planarconfig=planar, **options)
    return file.getvalue()


def noise(count, dtype):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (count, 16, 24), dtype)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    "count, dtype, options",
    [
        (3, np.uint16, {"photometric": "rgb"}),
        (3, np.uint16, {"photometric": "rgb", "extratags": [(274, "H", 1, 6, True)]}),
        (4, np.uint16, {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
        (4, np.uint16, {"photometric": "separated"}),
        (4, np.uint8, {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (2, np.uint8, {"photometric": "minisblack", "extrasamples": ["unassalpha"]}),
    ],
)
def test_planes_are_interleaved(count, dtype, options, compression):
    planes = noise(count, dtype)
    found = decode_strictly(tiff(planes, compression=compression, **options)).pixels
    assert np.array_equal(found, decode_strictly(tiff(planes, "contig", **options)).pixels)


def test_the_stated_depth_is_kept():
    planes, depth = noise(3, np.uint16) >> 4, [(281, "H", 1, 4095, True)]
    found = decode_strictly(tiff(planes, photometric="rgb", extratags=depth)).pixels
    assert np.array_equal(found, np.round(planes.transpose(1, 2, 0) / 4095 * 255))


@pytest.mark.parametrize("planar", ["separate", "contig"])
@pytest.mark.parametrize("count", [3, 13])
def test_bands_are_not_cut_to_the_first(count, planar):
    data = tiff(noise(count, np.uint8), planar, photometric="minisblack", compression="zlib")
    with pytest.raises(BadSample, match=f"{count} bands.*pixels='stored'"):
        decode_strictly(data)


def test_a_plane_that_is_cut_short():
    with pytest.raises(BadSample, match="cut short"):
        decode_strictly(tiff(noise(3, np.uint16), photometric="rgb")[:-100])
