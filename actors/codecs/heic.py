"""HEIC, as phones save it: a plug-in for our copy of Pillow, around the extra `heic`."""

from actors.blocks.failures import BadRecipe, BadSample
from actors.codecs.own_pillow import Image, ImageFile

FORMAT = "HEIC"
_BRANDS = b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"


class _HeicFile(ImageFile.ImageFile):
    """The primary image. libheif turns it upright, so its EXIF orientation is not passed on."""

    format = FORMAT

    def _open(self) -> None:
        try:
            import pi_heif
        except ImportError:
            raise BadRecipe("reading HEIC needs an extra: pip install 'ray-ingest[heic]'") from None
        file = pi_heif.open_heif(self.fp)
        self._primary = file[file.primary_index]
        self._size, self._mode = self._primary.size, self._primary.mode.upper()

    def load(self) -> "Image.core.PixelAccess | None":
        if self._im is None:
            picture = self._primary
            data = picture.data
            if picture.size != self.size:
                raise BadSample("the HEIC is damaged: its picture has not the stated size")
            image = Image.frombytes(
                picture.mode, self.size, data, "raw", picture.mode, picture.stride
            )
            self.im = (image if image.mode == self.mode else image.convert(self.mode)).im
        return Image.Image.load(self)


Image.register_open(FORMAT, _HeicFile, lambda head: head[4:8] == b"ftyp" and head[8:12] in _BRANDS)
