"""Runs torchvision's JPEG decoder and its change of hue in the core."""

import sys
from typing import Any

import torch
from PIL import Image

from actors.deferred import examples, kernels, methods, patches, usage
from actors.deferred.kernels import Declined, Surface

_UNCHANGED, _RGB = 0, 3  # of ImageReadMode


def install() -> None:
    """Patches those of torchvision's modules that the script has imported."""
    if pil := sys.modules.get("torchvision.transforms._functional_pil"):
        original = pil.adjust_hue
        patches.patch(pil, "adjust_hue", _adjust_hue, examples.agreement((0.1,), (-0.37,)))
        if v2 := sys.modules.get("torchvision.transforms.v2.functional"):
            kernels_by_type = v2._utils._KERNEL_REGISTRY[v2.adjust_hue]
            if kernels_by_type.get(Image.Image) is original:
                kernels_by_type[Image.Image] = pil.adjust_hue
    if "torchvision.io" in sys.modules:
        for name in ("decode_image", "decode_jpeg"):
            if original := getattr(torch.ops.image, name, None):
                setattr(
                    torch.ops.image, name, patches.in_front_of(original, _decode, _decodes_alike)
                )


def _adjust_hue(img: Any, hue_factor: float) -> Any:
    if not isinstance(img, Image.Image) or not -0.5 <= hue_factor <= 0.5:
        raise Declined
    return methods.turn_hue(img, int(hue_factor * 255))


def _decode(data: torch.Tensor, mode: int, apply_exif_orientation: bool = False) -> torch.Tensor:
    """Decodes the whole image now, since C++ code reads a tensor's memory directly."""
    if data.dtype != torch.uint8 or data.ndim != 1 or not data.is_cpu:
        raise Declined
    try:
        pixels = _pixels(data.numpy().tobytes(), mode, apply_exif_orientation)
    except Declined as obstacle:
        usage.note_file(str(obstacle))
        raise
    usage.note_file()
    return pixels.permute(2, 0, 1)


def _pixels(file: bytes, mode: int, applies_exif: bool) -> torch.Tensor:
    if not file.startswith(b"\xff\xd8\xff"):
        raise Declined("a file that is no JPEG")
    if applies_exif and b"Exif\0" in file:
        raise Declined("a JPEG that torchvision may have to turn")
    width, height, components = kernels.check_jpeg(file)
    if mode != _RGB and (mode, components) != (_UNCHANGED, 3):
        raise Declined("a JPEG that torchvision gives in grey")
    pixels = torch.empty((height, width, 3), dtype=torch.uint8, device="cpu")
    if not kernels.decode(file, 0, 0, Surface(pixels.data_ptr(), 3 * width, height, width, pixels)):
        raise Declined("a damaged or irregular JPEG")
    return pixels


def _decodes_alike(faster: Any, original: Any) -> bool:
    """Whether torchvision's decoder gives our pixels. It may use another JPEG library."""
    files = (torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in examples.jpegs())
    results = ((faster(file, _RGB, False), original(file, _RGB, False)) for file in files)
    return all(ours.equal(theirs) and ours.stride() == theirs.stride() for ours, theirs in results)
