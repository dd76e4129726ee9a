"""Decodes a file's bytes to upright RGB pixels. The content decides the format."""

from actors.blocks.failures import BadSample
from actors.codecs import planar, tiff
from actors.codecs.jpeg import Jpeg, read_jpeg_header
from actors.codecs.pillow import Bitmap, Raster
from actors.core.regions import Encoded

Picture = Jpeg | Raster | Bitmap


def open_picture(data: Encoded, *, exif: bool) -> Jpeg | Raster:
    """Reads the image's header. The pixels are decoded later, once the crop is known."""
    if not data:
        raise BadSample("the file is empty")
    if data[:3] == b"\xff\xd8\xff":
        return read_jpeg_header(data, exif=exif)
    return Raster(planar.interleaved(data) if bytes(data[:4]) in tiff.STARTS else data, exif=exif)
