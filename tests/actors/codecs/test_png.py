import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

import ingest
from actors.blocks.failures import BadSample
from actors.codecs import open_picture, pillow
from actors.codecs.label_maps import decode_label_map
from actors.codecs.png import plain_values
from actors.operations import Crop
from tests.support.helpers import SMALL, decode_bytes

NOISE = np.random.default_rng(0).integers(1, 256, (96, 80, 3), np.uint8)


def chunk(kind, data):
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def png(rows, width, height, after=b""):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + after + chunk(b"IEND", b"")


@pytest.mark.parametrize("rows", [1, 48, 95])
def test_missing_rows_are_not_filled_in(rows):
    for key in range(5):
        with pytest.raises(ingest.SampleError, match="of its rows"):
            decode_bytes(png(NOISE[:rows], 80, 96), SMALL, key)
    assert not decode_bytes(png(0 * NOISE, 80, 96)).any()


def test_an_interlaced_png_without_its_last_row(data):
    file = next(data.glob("odd/**/basi2c08.png")).read_bytes()
    start, end = file.index(b"IDAT") + 4, file.index(b"IEND") - 8
    rows = zlib.decompress(file[start:end])[: -(1 + 3 * 32)]
    with pytest.raises(ingest.SampleError, match="of its rows"):
        decode_bytes(file[: start - 8] + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""))


def test_a_tiff_that_lacks_strips():
    tifffile.imwrite(file := io.BytesIO(), NOISE, rowsperstrip=8)
    file.seek(0)
    with tifffile.TiffFile(file) as written:
        written.pages[0].tags["ImageLength"].overwrite(200)
    with pytest.raises(ingest.SampleError, match="cut short"):
        decode_bytes(file.getvalue())


def test_metadata_may_be_large_and_come_after_the_pixels():
    xmp = b'<x tiff:Orientation="3">' + b" " * 3_000_000
    late = chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(xmp))
    assert np.array_equal(decode_bytes(png(NOISE, 80, 96, late)), NOISE[::-1, ::-1])
    assert PngImagePlugin.MAX_TEXT_CHUNK == 1 << 20
    huge = chunk(b"zTXt", b"note\0\0" + zlib.compress(bytes(65 << 20), 1))
    with pytest.raises(ingest.SampleError, match="metadata is over the limit of 64 MiB"):
        decode_bytes(png(NOISE, 80, 96, huge))


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("PNG", "RGB", {}),
        ("PNG", "RGBA", {}),
        ("PNG", "LA", {}),
        ("PNG", "P", {}),
        ("BMP", "RGB", {}),
        ("PPM", "RGB", {}),
        ("TIFF", "RGB", {}),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}),
    ],
)
def test_a_large_image_is_copied_in_bands(monkeypatch, format, mode, options):
    monkeypatch.setattr(pillow, "_BAND_PIXELS", 500)
    monkeypatch.setattr(pillow, "_WORTH_NO_COPY", 100)
    Image.fromarray(NOISE).convert(mode).save(file := io.BytesIO(), format, **options)
    picture, expected = open_picture(file.getvalue(), exif=True), Image.open(file).convert("RGB")
    assert np.array_equal(picture.decode(picture.area), expected)
    assert np.array_equal(picture.decode(Crop(9, 5, 70, 61)), expected.crop((5, 9, 66, 79)))


def test_real_label_maps_take_the_quick_way(data):
    paths = sorted(data.glob("ade20k/*/annotations/*/*"))
    assert len(paths) == 45
    for path in paths:
        assert np.array_equal(plain_values(path.read_bytes()), Image.open(path))


def test_a_label_map_opens_alike_without_the_core(data, monkeypatch):
    def outcome(file):
        try:
            return decode_label_map(bytearray(file), exif=True)
        except BadSample as error:
            return str(error)

    files = [path.read_bytes() for path in sorted(data.glob("odd/**/*.png"))]
    turned, text = Image.Exif(), PngImagePlugin.PngInfo()
    turned[0x0112] = 6
    text.add_text("Raw profile type exif", f"\nexif\n0\n{turned.tobytes().hex()}")
    for options in {"exif": turned}, {"pnginfo": text}, {}:
        Image.fromarray(NOISE[..., 0]).save(saved := io.BytesIO(), "PNG", **options)
        files.append(saved.getvalue())
    plain, rows = files[-1], b"".join(b"\0" + row.tobytes() for row in NOISE[..., 0])
    for wrong in rows[:-81], rows + rows, b"\5" + rows[1:]:
        files.append(plain[:33] + chunk(b"IDAT", zlib.compress(wrong)) + chunk(b"IEND", b""))
    files += [plain[:at] for at in (20, 40, 2000, -12)]
    files += [plain[:at] + bytes([plain[at] ^ 1]) + plain[at + 1 :] for at in (18, 36, 900, -14)]
    found = [*map(outcome, files)]
    assert sum(isinstance(one, np.ndarray) for one in found) > 40
    monkeypatch.setenv("INGEST_CORE", "0")
    np.testing.assert_equal(found, [*map(outcome, files)])
