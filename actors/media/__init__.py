"""Encoded bytes to upright RGB pixels. The content decides the format."""

from actors.failures import BadSample
from actors.media.jpeg import Jpeg, read_jpeg_header
from actors.media.pillow import Bitmap, decode_with_pillow

Picture = Jpeg | Bitmap


def open_picture(data: bytearray, *, exif: bool) -> Picture:
    """Learn the image's size. A JPEG is decoded later, once its crop is known."""
    if not data:
        raise BadSample("the file is empty")
    if data.startswith(b"\xff\xd8\xff"):
        return read_jpeg_header(data, exif=exif)
    return Bitmap(decode_with_pillow(data, exif=exif))
