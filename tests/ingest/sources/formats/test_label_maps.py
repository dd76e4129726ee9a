"""Label maps as people save them: read rightly, or refused with the argument that settles it."""

import io

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import ingest
from tests.support.helpers import batch_of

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


COLOURS = np.array([(0, 0, 0), (128, 64, 128), (220, 20, 60)], np.uint8)


def test_a_palette_reads_colours_however_they_are_stored(tmp_path):
    painted = Image.fromarray(COLOURS[INDICES])
    own_order = painted.quantize(3)
    assert not np.array_equal(own_order, INDICES)
    pairs(tmp_path, saved(painted), saved(painted.convert("RGBA")), saved(own_order))
    for palette in (COLOURS, ["black", "#804080", (220, 20, 60)]):
        assert np.array_equal(labels(tmp_path, palette=palette), [INDICES] * 3)
    merged = {(0, 0, 0): 255, (128, 64, 128): 300, (220, 20, 60): 300}
    assert np.array_equal(labels(tmp_path, palette=merged)[0], np.where(INDICES, 300, 255))
    with pytest.raises(ingest.SampleError, match=r"0\.png: it holds \(220, 20, 60\), which pal"):
        labels(tmp_path, palette=COLOURS[:2])
    assert len(ingest.open(tmp_path, palette=COLOURS).filter(lambda m: m.max() == 2)) == 3


def test_black_and_white_maps_are_reported_and_settled(tmp_path, caplog):
    pairs(tmp_path, saved((INDICES == 1) * np.uint8(255)))
    assert np.array_equal(labels(tmp_path, palette=[0, 255])[0], INDICES == 1)
    assert not caplog.text
    with pytest.raises(ingest.SourceError, match=r"0 and 255.*palette=\[0, 255\]"):
        ingest.open(tmp_path)
    assert labels(tmp_path, palette={0: 0, 255: 255}).max() == 255


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("JPEG", {}),
        ("WEBP", {}),
        ("AVIF", {}),
        ("TIFF", {"compression": "jpeg"}),
        ("JPEG2000", {"irreversible": True}),
    ],
)
def test_lossy_maps_need_a_palette(tmp_path, format, options):
    pairs(tmp_path, saved((INDICES == 1) * np.uint8(255), format, **options))
    assert np.array_equal(labels(tmp_path, palette=[0, 255])[0], INDICES == 1)
    with pytest.raises(ingest.IngestError, match=r"lossy.*palette=\[0, 255\]"):
        labels(tmp_path)
    with pytest.raises(ingest.SampleError, match="too close"):
        labels(tmp_path, palette=[0, 1, 2])


def test_lossless_webp_and_jpeg_2000_need_none(tmp_path):
    pairs(tmp_path, saved(INDICES, "WEBP", lossless=True), saved(INDICES, "JPEG2000"))
    assert np.array_equal(labels(tmp_path), [INDICES] * 2)


@pytest.mark.parametrize(
    ("options", "filler"),
    [({}, -100), ({"ignore_index": 0}, 0), ({"ignore_index": 7}, 7), ({"dtype": "uint8"}, 255)],
)
def test_a_filler_rows_map_is_ignored(tmp_path, options, filler):
    source = ingest.open(pairs(tmp_path, saved(INDICES)))
    recipe = ingest.Recipe([ingest.transforms.ConvertLabelMap(**options)], train=False)
    (batch,) = ingest.Loader(source, recipe, batch_size=2, last="pad", pool=ingest.Pool(workers=0))
    assert np.array_equal(batch["label"], [INDICES, np.full(INDICES.shape, filler)])


@pytest.mark.parametrize("palette", [[], "voc", [0, (1, 2, 3)], [0, 0], {0: -1}, [0.5], 7, {0, 9}])
def test_a_wrong_palette(tmp_path, palette):
    with pytest.raises(ingest.ConfigError, match="palette"):
        ingest.open(pairs(tmp_path, saved(INDICES)), palette=palette)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("width", [24, 32])
def test_a_map_without_its_images_orientation(tmp_path, orientation, width):
    stored = np.ascontiguousarray(INDICES[:, :width])
    image = saved(stored, orientation=orientation)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(image))))
    as_stored = ingest.Recipe([], layout="channels_last", exif=False)
    for drawn_on, pixels in ("stored", stored), ("upright", upright):
        folder = pairs(tmp_path / drawn_on, saved(pixels), image=image)
        assert np.array_equal(labels(folder, label_orientation=drawn_on)[0], upright)
        assert np.array_equal(labels(folder, as_stored, label_orientation=drawn_on)[0], stored)
        if pixels.shape == stored.shape:
            with pytest.raises(ingest.SampleError, match=r"label_orientation=.*exif=False"):
                labels(folder)
        else:
            assert np.array_equal(labels(folder)[0], upright)
    assert np.array_equal(labels(pairs(tmp_path / "tagged", image, image=image))[0], upright)


def test_mixed_maps_follow_the_joined_classes(tmp_path):
    marked = np.where(np.eye(24, 32), 255, INDICES).astype(np.uint8)
    names = ["void", "screen", "screen"], ["void", "person", "screen"], ["sky", "void"]
    parts = [ingest.open(pairs(tmp_path, saved(marked)), classes=["a"]) for _ in names]
    for part, own in zip(parts, names, strict=True):
        part.classes = own
    both = ingest.mix(parts[:2], weights=[1, 1])
    assert both.classes == ["void", "screen", "screen", "person"]
    found = batch_of(both, AS_IS)["label"]
    assert np.array_equal(found[0], marked)
    assert np.array_equal(found[1], np.where(marked == 255, 255, np.array([0, 3, 1])[INDICES]))
    with pytest.raises(ingest.SampleError, match="it holds 2, which its source's classes="):
        batch_of(ingest.mix(parts, weights=[1, 1, 1]), AS_IS)


def test_tags_that_are_numbered_differently_do_not_mix(tmp_path):
    (tmp_path / "0.png").write_bytes(saved(INDICES))
    for name, tags in ("a", "rust scab"), ("b", "mould rust"):
        (tmp_path / f"{name}.csv").write_text(f"path,label\n0.png,{tags}\n")
    with pytest.raises(ingest.ConfigError, match="same classes="):
        ingest.mix([ingest.open(tmp_path / f"{n}.csv", tags=" ") for n in "ab"], weights=[1, 1])
