"""`ToTensor`, `Normalize` and their like, as one lookup of each byte.

The table comes from running the script's own steps on an image that has every level, so it holds
the very floats that they give.
"""

import sys
from collections.abc import Callable, Hashable
from functools import partial, wraps
from itertools import groupby
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from actors.deferred import examples, kernels, patches
from actors.deferred.kernels import Declined, Surface
from actors.deferred.storage import any_pixels
from ingest.frameworks.torch.deferred import batches

_V1, _V2 = "torchvision.transforms", "torchvision.transforms.v2"
_STEPS = {
    _V1: ("ToTensor", "PILToTensor", "ConvertImageDtype", "Normalize"),
    _V2: (
        "ToTensor",
        "PILToTensor",
        "ToImage",
        "ToDtype",
        "ConvertImageDtype",
        "Normalize",
        "ToPureTensor",
    ),
    "timm.data.transforms": ("MaybeToTensor", "MaybePILToTensor"),
}
_SETTINGS = "mean", "std", "dtype", "scale"
_MOST_TABLES = 64
_FLOATS: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}


class _Table(NamedTuple):
    floats: bytes
    is_planar: bool
    kind: type[torch.Tensor]


_tables: dict[tuple[Any, ...], _Table | None] = {}


def install() -> None:
    """Patches those of torchvision's modules that the script has imported."""
    for module, name in ((_V1, "__call__"), (_V2, "forward")):
        compose: Any = getattr(sys.modules.get(module), "Compose", None)
        if compose and patches.is_original(compose, name):
            setattr(compose, name, _fusing(getattr(compose, name)))
    if _V1 in sys.modules:
        functional = sys.modules[_V1].functional
        for name in ("to_tensor", "convert_image_dtype"):
            original = getattr(functional, name)
            patches.patch(functional, name, partial(_call, original))
            if (patched := getattr(functional, name)) is not original:
                patched.__prepare_scriptable__ = lambda original=original: original


def _fusing(compose: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `Compose`'s loop, so that each run of the steps that we know is one lookup."""
    known = _known_steps()

    def run(steps: list[Any], *inputs: Any) -> Any:
        return compose(SimpleNamespace(transforms=steps), *inputs)

    def fused(steps: list[Any], *inputs: Any) -> Any:
        try:
            [image] = inputs
            return _look_up(image, tuple(map(_key, steps)), partial(run, steps))
        except (Declined, TypeError, ValueError):
            pass
        return run(steps, *inputs)

    @wraps(compose)
    def patched(self: Any, *inputs: Any, **keywords: Any) -> Any:
        if keywords or type(listed := vars(self).get("transforms")) is not list:
            return compose(self, *inputs, **keywords)
        steps: list[Any] = []
        for is_known, group in groupby(listed, lambda step: type(step) in known):
            run_of_steps = [*group]
            steps += [partial(fused, run_of_steps)] if is_known else run_of_steps
        return run(steps, *inputs)

    return patched


def _known_steps() -> set[type]:
    found = (
        getattr(sys.modules.get(module), name, None) for module in _STEPS for name in _STEPS[module]
    )
    return {step for step in found if step}


def _key(step: Any) -> Hashable:
    settings = vars(step)
    if any(map(settings.get, ("forward", "_forward_hooks", "_forward_pre_hooks"))):
        raise Declined
    return type(step), *(_frozen(settings[name]) for name in _SETTINGS if name in settings)


def _frozen(value: Any) -> Hashable:
    """Returns a setting as part of a key. One that varies by pixel stays a list, and fails."""
    value = value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value
    return tuple(value) if type(value) is list else value


def _call(function: Callable[..., Any], image: Any, *arguments: Any) -> torch.Tensor:
    return _look_up(image, (function, *arguments), lambda levels: function(levels, *arguments))


def _look_up(image: Any, settings: Hashable, steps: Callable[[Any], Any]) -> torch.Tensor:
    kind = Image.Image if isinstance(image, Image.Image) else type(image)
    key = settings, kind, torch.get_default_dtype()
    if key not in _tables:
        if len(_tables) >= _MOST_TABLES:
            raise Declined
        _tables[key] = _learn(kind, steps)
    if not (table := _tables[key]):
        raise Declined
    source = _bytes_of(image)
    shape = 3, source.height, source.width
    if table.is_planar:
        result, is_placed = batches.new_image(shape)
    else:
        result = torch.empty_permuted(shape, (1, 2, 0), **_FLOATS)
        is_placed = False
    arguments = kernels.doubles(table.is_planar, is_placed) + table.floats
    kernels.write("floats", source, result.data_ptr(), arguments)
    return result if table.kind is torch.Tensor else result.as_subclass(table.kind)


def _bytes_of(image: Any) -> Surface:
    """Returns the image's bytes, or declines an image in another layout than the table's."""
    if isinstance(image, Image.Image):
        if image.mode != "RGB" or min(image.size) < 2:
            raise Declined
        return any_pixels(image, even_if_small=True).whole()
    if isinstance(image, torch.Tensor):
        if image.dtype != torch.uint8 or image.ndim != 3:
            raise Declined
        image = image.numpy().transpose(1, 2, 0)  # a TypeError, unless it is dense and on the CPU
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.flags.c_contiguous:
        raise Declined
    if min(image.shape) < 2 or not kernels.fits(image.shape):
        raise Declined
    return Surface.of(image)


def _learn(kind: type, steps: Callable[[Any], Any]) -> _Table | None:
    """Learns the steps' table, or returns None unless each float depends on one level alone."""
    levels = np.arange(256, dtype=np.uint8).repeat(3).reshape(16, 16, 3)
    noise = examples.array()
    try:
        with patches.paused():
            result, other = (steps(_as(kind, array.copy())) for array in (levels, noise // 2))
        table = result.numpy().reshape(3, 256)
        found = other.numpy().transpose(1, 2, 0)
    except Exception:  # the steps will raise it again, if it is theirs
        return None
    if result.dtype != torch.float32 or result.stride() not in ((256, 16, 1), (1, 48, 3)):
        return None
    if not np.array_equal(table[range(3), noise // 2], found):
        return None
    return _Table(table.tobytes(), result.is_contiguous(), type(result))


def _as(kind: type, array: np.ndarray) -> Any:
    if kind is Image.Image:
        return Image.fromarray(array)
    if kind is np.ndarray:
        return array
    if kind is not torch.Tensor and kind is not sys.modules["torchvision.tv_tensors"].Image:
        raise Declined
    return torch.from_numpy(array).permute(2, 0, 1).as_subclass(kind)
