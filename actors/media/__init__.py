"""Encoded bytes to upright RGB pixels. The content decides the format."""

from actors.failures import BadSample
from actors.media.jpeg import Jpeg, read_jpeg_header
from actors.media.pillow import Bitmap, Raster
from actors.media.tiles import Encoded

Picture = Jpeg | Raster | Bitmap


def open_picture(data: Encoded, *, exif: bool) -> Jpeg | Raster:
    """Learn the image's size. It is decoded once its crop is known."""
    if not data:
        raise BadSample("the file is empty")
    if data[:3] == b"\xff\xd8\xff":
        return read_jpeg_header(data, exif=exif)
    return Raster(data, exif=exif)
