"""TIFFs with a plane for each sample, most of which Pillow and OpenCV garble or cut to one."""

import io
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from actors.blocks.failures import BadSample
from actors.codecs import rgb, stored, tiff
from actors.codecs.exif import ORIENTATION_TAG
from actors.codecs.own_pillow import TiffImagePlugin
from actors.core.regions import Encoded
from actors.operations import Crop
from actors.process import memory

_GREY = 0, 1
_COMPRESSION, _EXTRA_SAMPLES = 259, 338


def interleaved(data: Encoded) -> Encoded:
    """Returns the TIFF with each pixel's samples side by side, if Pillow needs that.

    Raises:
        BadSample: It has several bands, and does not say that they are colours.
    """
    tags = _tags(data)
    samples = tags.get(tiff.SAMPLES_PER_PIXEL, 1)
    is_grey = tags.get(tiff.PHOTOMETRIC) in _GREY
    if not isinstance(samples, int) or samples == 1:
        return data
    if is_grey and samples > 2:
        raise BadSample(f"the TIFF has {samples} bands, with no conversion to RGB; {rgb.REMEDY}")
    extra = tags.get(_EXTRA_SAMPLES)
    bits = tags.get(tiff.BITS_PER_SAMPLE, ())[:1]
    is_easy = bits == (8,) and not is_grey and not (extra and tags.get(_COMPRESSION, 1) == 1)
    if tags.get(tiff.PLANAR) != 2 or is_easy:
        return data
    if not (planes := stored.open_tiff(data, exif=False, first_page=True)):
        raise BadSample("the TIFF has a plane for each sample, in colours that cannot be decoded")
    import tifffile

    pixels = planes.decode(Crop(0, 0, planes.height, planes.width))
    memory.need(len(data) + 4 * pixels.nbytes)
    stated = {tag: tags.get(tag) for tag in (ORIENTATION_TAG, *tiff.MAX_SAMPLE_VALUES)}
    if bits not in ((8,), (16,)):
        stated[tiff.MAX_SAMPLE_VALUES[0]] = 2 ** min(bits[0], 16) - 1
    try:
        tifffile.imwrite(
            file := io.BytesIO(),
            pixels,
            photometric=tags[tiff.PHOTOMETRIC],
            planarconfig="contig",
            extrasamples=extra,
            extratags=[(tag, "H", 1, int(np.max(n)), True) for tag, n in stated.items() if n],
        )
    except Exception as error:  # it raises many types if the tags contradict each other
        raise BadSample(f"decoding failed: {error}") from None
    return file.getbuffer()


def _tags(data: Encoded) -> dict[int, Any]:
    """Returns some tags of the first page, or none if it is damaged, which decoding will report."""
    wanted = tiff.SAMPLES_PER_PIXEL, tiff.PHOTOMETRIC, tiff.PLANAR, tiff.BITS_PER_SAMPLE
    wanted_too = _COMPRESSION, _EXTRA_SAMPLES, ORIENTATION_TAG, *tiff.MAX_SAMPLE_VALUES
    with suppress(Exception):
        tags = TiffImagePlugin.ImageFileDirectory_v2(
            bytes(data[: 16 if b"+" in bytes(data[:4]) else 8])
        )
        file = pa.BufferReader(pa.py_buffer(data))
        file.seek(tags.next)
        tags.load(file)
        return {tag: tags[tag] for tag in (*wanted, *wanted_too) if tag in tags}
    return {}
