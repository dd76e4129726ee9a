"""Images that are not 8-bit RGB: from files with `pixels="stored"`, and as arrays."""

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import ingest
from ingest import transforms as T
from tests.support.helpers import batch_of, decode_bytes

AS_IT_IS = ingest.Recipe([], pixels="stored")
BILINEAR = v2.InterpolationMode.BILINEAR


def smooth(dtype, channels, seed=0):
    coarse = np.random.default_rng(seed).random((channels, 4, 5))
    values = np.dstack([cv2.resize(plane, (50, 40)) for plane in coarse])
    if np.dtype(dtype).kind == "f":
        return (values * 2000 - 1000).astype(dtype)
    least, most = max(np.iinfo(dtype).min, -(2**30)), min(np.iinfo(dtype).max, 2**30)
    return (least + values * (most - least)).astype(dtype)


def stored(path, recipe=AS_IT_IS):
    return decode_bytes(path.read_bytes(), recipe)


def assert_same(found, expected):
    assert found.dtype == expected.dtype and np.array_equal(found, np.atleast_3d(expected))


@pytest.mark.parametrize(
    ("dtype", "channels", "options"),
    [
        ("uint8", 1, {}),
        ("uint16", 1, {"byteorder": ">", "compression": "lzw"}),
        ("int16", 3, {"photometric": "rgb", "planarconfig": "separate"}),
        ("uint16", 13, {"planarconfig": "contig", "tile": (16, 16), "compression": "zlib"}),
        ("float32", 5, {"planarconfig": "separate", "compression": "zstd", "predictor": True}),
        ("float64", 2, {"planarconfig": "contig", "bigtiff": True}),
        ("uint16", 6, {"imagej": True, "metadata": {"axes": "CYX"}}),
        ("float32", 7, {}),
    ],
)
def test_a_tiff_gives_what_was_written(tmp_path, dtype, channels, options):
    pixels, path = smooth(dtype, channels), tmp_path / "a.tif"
    is_planar = options.get("planarconfig") == "separate" or "imagej" in options
    written = np.moveaxis(pixels, 2, 0) if is_planar else pixels.squeeze()
    tifffile.imwrite(path, written, **{"photometric": "minisblack", **options})
    assert_same(stored(path), pixels)
    with pytest.raises(ingest.SampleError):
        decode_bytes(path.read_bytes()[: path.stat().st_size // 2], AS_IT_IS)


def test_a_tiff_is_turned_upright_and_a_stack_is_refused(tmp_path):
    pixels, path = smooth("uint16", 1)[..., 0], tmp_path / "a.tif"
    tifffile.imwrite(path, pixels, extratags=[(274, "H", 1, 6)])
    assert_same(stored(path), np.rot90(pixels, -1))
    assert_same(stored(path, ingest.Recipe([], pixels="stored", exif=False)), pixels)
    tifffile.imwrite(path, np.zeros((2, 3, 8, 9), "uint16"), imagej=True)
    with pytest.raises(ingest.SampleError, match="several images, with the axes ZCYX"):
        stored(path)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_png_gives_what_was_written(tmp_path, dtype, channels):
    pixels = smooth(dtype, channels)
    cv2.imwrite(tmp_path / "a.png", pixels[..., [2, 1, 0, 3][:channels] if channels > 1 else 0])
    assert_same(stored(tmp_path / "a.png"), pixels)


def test_every_awkward_file_keeps_its_size_and_its_bands(data):
    for line in (data / "odd/INDEX.tsv").read_text().splitlines()[1:]:
        name, _, mode, *_ = line.split("\t")
        if name.startswith("tiff/16bit."):  # 10 bits, which have no conversion to RGB
            assert_same(stored(data / "odd" / name), tifffile.imread(data / "odd" / name))
        elif mode:
            found, rgb = stored(data / "odd" / name), stored(data / "odd" / name, ingest.Recipe([]))
            bands = {"P": (3, 4), "RGBA": (2, 4)}.get(mode) or [Image.getmodebands(mode)]
            assert found.shape[:2] == rgb.shape[:2] and found.shape[2] in bands, name
            if mode in ("L", "RGB", "I;16", "1") and not name.startswith("pngsuite/tb"):  # tRNS
                scale = 257 if found.dtype == np.uint16 else 1
                assert np.abs(found[..., :3] / scale - rgb).max() <= 1, name


GEOMETRY = [
    (T.Resize((17, 23)), v2.Resize((17, 23))),
    (T.Resize(61, "bicubic", antialias=False), v2.Resize(61, 3, antialias=False)),
    (T.Resize((20, 25), "nearest"), v2.Resize((20, 25), 0)),
    (T.Compose([T.Pad(3, 7), T.CenterCrop(44)]), v2.Compose([v2.Pad(3, 7), v2.CenterCrop(44)])),
    (T.RandomHorizontalFlip(1), F.horizontal_flip),
    (T.RandomRotation((90, 90), expand=True), lambda x: x.rot90(1, (1, 2))),
    (
        T.RandomAffine((9, 9), None, (1.5, 1.5), interpolation="bilinear"),
        lambda x: F.affine(x, 9, [0, 0], 1.5, [0, 0], BILINEAR),
    ),
    (T.GaussianBlur(7, 1), v2.GaussianBlur(7, 1)),
]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int32", "float16", "float64"])
@pytest.mark.parametrize("channels", [1, 2, 9])
def test_geometry_keeps_any_type_and_matches_torchvision(dtype, channels):
    pixels = smooth(dtype, channels)
    wide = torch.from_numpy(pixels.astype(float)).permute(2, 0, 1)
    for ours, theirs in GEOMETRY:
        found = ingest.Recipe([ours])({"image": pixels, "index": 0})["image"]
        error = np.abs(found - theirs(wide).numpy()).mean() / np.ptp(wide.numpy())
        assert found.dtype == dtype and error < (2e-3 if pixels.itemsize == 1 else 6e-4), ours


@pytest.mark.parametrize(
    ("dtype", "max_value", "white"),
    [("uint8", None, 255), ("uint16", None, 65535), ("float32", None, 1), ("int32", 4095, 4095)],
)
def test_files_come_through_normalize_into_batches(tmp_path, dtype, max_value, white):
    images = np.stack([smooth(dtype, 5, seed) for seed in range(3)])
    (tmp_path / "field").mkdir()
    for number, pixels in enumerate(images):
        path = tmp_path / f"field/{number}.tif"
        tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig")
    source, mean = ingest.open(tmp_path), np.linspace(0.1, 0.5, 5)
    steps = [v2.CenterCrop(40), T.Normalize(mean, [0.5], max_value=max_value)]
    for count, expected in ((1, images), (2, (images / white - mean) / 0.5)):
        recipe = ingest.Recipe(steps[:count], pixels="stored", train=False)
        (batch,) = ingest.Loader(source, recipe, batch_size=4, last="pad").torch()
        found = batch["image"].numpy()
        assert found.dtype == (dtype if count == 1 else "float32") and not found[3].any()
        assert np.allclose(found[:3], expected[:, :, 5:45].transpose(0, 3, 1, 2), 1e-5, 1e-5)
        assert np.array_equal(recipe(source[1])["image"], found[1])
        assert np.array_equal(batch_of(source, recipe, on=("torch", "cpu"))["image"], found[:3])


def test_what_cannot_be_done_is_explained():
    sample = {"image": smooth("int32", 3), "index": 0}
    with pytest.raises(ingest.ConfigError, match="range of int32 pixels; give it max_value"):
        ingest.Recipe([T.Normalize([0], [1])])(sample)
    with pytest.raises(ingest.ConfigError, match="need uint8 RGB or grey, not int32"):
        ingest.Recipe([T.ColorJitter(0.1)])(sample)


def test_torchvisions_colour_transforms_are_called_on_stored_floats():
    pixels = smooth("float32", 3) / 2000 + 0.5
    found = ingest.Recipe(v2.RandomInvert(1), pixels="stored")({"image": pixels, "index": 0})
    assert np.allclose(found["image"], 1 - pixels.transpose(2, 0, 1))
