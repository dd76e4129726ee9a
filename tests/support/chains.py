"""Runs given operations on a back end, with no recipe and no Ray."""

import io
from functools import cache

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from actors import backends, blocks, kinds
from actors import operations as op
from actors.backends.plans.device_plan import DevicePlan
from actors.backends.torch.device import Device, torch_type
from actors.kinds.schema import Schema
from actors.worker.worker import Worker

EVERYWHERE = [
    pytest.param(
        (backend, device),
        id=f"{backend}-{device}",
        marks=pytest.mark.skipif(
            # With a GPU, the `torch` back end fails where its decoder is missing.
            backend not in backends.installed()
            or (device != "cpu" and not torch.cuda.is_available()),
            reason=f"no {backend} on {device}",
        ),
    )
    for backend in backends.BATCH_BACKENDS
    for device in ("cpu", "cuda:0")
]


def encoded(pixels, format="JPEG"):
    Image.fromarray(np.asarray(pixels)).save(file := io.BytesIO(), format, quality=95)
    return file.getvalue()


@cache
def small_files(data):
    """Photographs of unequal sizes. Every second is a PNG, which is the same for every decoder."""
    paths = sorted(data.glob("imagenet/val/*/*"))[:24]
    images = (
        Image.open(p).convert("RGB").resize((90 - 2 * n, 40 + n)) for n, p in enumerate(paths)
    )
    return [encoded(image, "PNG" if number % 2 else "JPEG") for number, image in enumerate(images)]


def small_volumes():
    rng = np.random.default_rng(0)
    return [rng.standard_normal((9 + number % 2, 12, 11, 2), np.float32) for number in range(12)]


def block_of(cells, keys=None):
    """From files' bytes, or from volumes."""
    kind = blocks.ARRAYS if isinstance(cells[0], np.ndarray) else pa.large_binary()
    return pa.table(
        {
            "image": blocks.column_of(cells, kind),
            "index": np.arange(len(cells)),
            blocks.KEY: np.array(range(len(cells)) if keys is None else keys, np.uint64),
            blocks.FAILURE: blocks.failure_column([None] * len(cells)),
        }
    )


class CallableWorker(Worker):
    def __call__(self, block):
        return self.decode(block)[0]


def worker_of(block, draw, on=()):
    lead = kinds.Volume() if block["image"].type == blocks.ARRAYS else kinds.Image()
    return CallableWorker(Schema({"image": lead}), draw, kinds.Settings(), *on)


def plan_of(cells, draw):
    block = block_of(cells)
    return DevicePlan(worker_of(block, draw, ["torch"]).plan(block), "image")


def arrays_of(decoded, name="image"):
    reader = blocks.ArrayReader(blocks.whole(decoded[name]))
    return [reader[row] for row in range(len(decoded))]


def made(cells, draw, on=(), keys=None):
    """Each row's array. A row that fails, or that the host has a part in, is an error."""
    block = block_of(cells, keys)
    decoded = worker_of(block, draw, on)(block)
    assert not any(decoded[blocks.FAILURE].to_pylist())
    assert not on or not any(decoded[blocks.ON_HOST].to_pylist())
    return arrays_of(decoded)


def _window(rng, height, width):
    sides = [int(rng.integers(1 + side // 3, side + 1)) for side in (height, width)]
    corner = [int(rng.integers(room + 1)) for room in (height - sides[0], width - sides[1])]
    return op.Crop(*corner, *sides)


def _sides(rng):
    return rng.integers(8, 70, 2).tolist()


def _either(rng):
    return bool(rng.integers(2))


def _resize(rng, *_):
    kernel = ("nearest", "nearest-exact", "bilinear", "bicubic")[rng.integers(4)]
    antialias = _either(rng)
    half_pixel = antialias or kernel.startswith("nearest") or _either(rng)
    return op.ResizeTo(*_sides(rng), kernel, antialias, half_pixel)


def _pad(rng, *_):
    border = ("constant", "edge", "reflect", "symmetric")[rng.integers(4)]
    return op.PadBy(*rng.integers(9, size=4).tolist(), (int(rng.integers(256)),), border)


def _affine(rng, *_):
    matrix = np.eye(2, 3) + rng.normal(0, [0.3, 0.3, 5], (2, 3))
    return op.Affine(matrix, *_sides(rng), _either(rng), (int(rng.integers(256)),))


def _erase(rng, height, width):
    area = _window(rng, height, width)
    shape = (1,) if _either(rng) else (area.height, area.width, 1)
    return op.Erase(area, rng.integers(256, size=shape, dtype=np.uint8))


def _factor(kind):
    return lambda rng, *_: kind(rng.uniform(0.1, 1.9))


FOR_IMAGES = {
    op.Crop: _window,
    op.PadBy: _pad,
    op.ResizeTo: _resize,
    op.Flip: lambda rng, *_: op.Flip(_either(rng)),
    op.Rotate: lambda rng, *_: op.Rotate(rng.uniform(-180, 180), _either(rng), (99,)),
    op.Affine: _affine,
    op.Erase: _erase,
    op.Deform: lambda rng, *_: op.Deform(rng.normal(0, 3, (5, 5, 2)).astype(np.float32)),
    op.Blur: lambda rng, *_: op.Blur(
        rng.uniform(0.1, 2), *(2 * rng.integers(6, size=2) + 1).tolist(), _either(rng)
    ),
    op.Brightness: _factor(op.Brightness),
    op.Contrast: _factor(op.Contrast),
    op.ChannelContrast: _factor(op.ChannelContrast),
    op.Saturation: _factor(op.Saturation),
    op.HsvSaturation: _factor(op.HsvSaturation),
    op.Sharpness: _factor(op.Sharpness),
    op.Hue: lambda rng, *_: op.Hue(rng.uniform(-0.5, 0.5)),
    op.Grey: lambda rng, *_: op.Grey(1 if _either(rng) else 3),
    op.Solarize: lambda rng, *_: op.Solarize(rng.uniform(0, 256)),
    op.Posterize: lambda rng, *_: op.Posterize(int(rng.integers(9))),
    op.Autocontrast: lambda *_: op.Autocontrast(),
    op.Equalize: lambda *_: op.Equalize(),
    op.EqualizeGrey: lambda *_: op.EqualizeGrey(),
    op.BicubicAffine: lambda rng, *sides: op.BicubicAffine(
        _affine(rng, *sides).matrix, *sides, True, (70,)
    ),
    op.Perspective: lambda rng, *_: op.Perspective(
        np.eye(3) + rng.normal(0, [[0.1, 0.1, 3], [0.1, 0.1, 3], [1e-3, 1e-3, 0]]), _either(rng)
    ),
    op.Displace: lambda rng, *sides: op.Displace(
        rng.normal(0, 2, (*sides, 2)).astype(np.float32), _either(rng), (30,)
    ),
    op.LiftShadows: lambda rng, *_: op.LiftShadows(int(rng.integers(20))),
    op.Permute: lambda rng, *_: op.Permute(tuple(rng.permutation(3).tolist())),
    op.Rgb: lambda *_: op.Rgb(),
    op.PixelNoise: lambda rng, *_: op.PixelNoise(0, 0.1, True, int(rng.integers(2**63))),
}
"""From a generator and the sides so far to an operation."""
FOR_VOLUMES = {
    op.Window: lambda rng, *_: op.Window(tuple(rng.integers(-3, 3, 3).tolist()), (8, 12, 10)),
    op.Zoom: lambda rng, *sides: op.Zoom(tuple(int(rng.integers(3, n + 1)) for n in sides)),
    op.Mirror: lambda rng, *_: op.Mirror(int(rng.integers(3))),
    op.Noise: lambda rng, *_: op.Noise(rng.uniform(0, 0.3), rng.spawn(1)[0]),
    op.Smooth: lambda rng, *_: op.Smooth(rng.uniform(0.5, 1.5), _either(rng)),
    op.Intensity: lambda rng, *_: op.Intensity(*rng.uniform(0.7, 1.3, 2).tolist()),
}


def drawing(makers, length=1):
    """So many operations, each from any of the makers."""
    makers = list(makers)

    def draw(key, canvas):
        rng = np.random.default_rng(key)
        for _ in range(length):
            yield makers[rng.integers(len(makers))](rng, *canvas.sides)

    return draw


def patches(key, canvas):
    yield FOR_VOLUMES[op.Window](np.random.default_rng(key))
    yield from drawing(FOR_VOLUMES.values(), length=6)(key, canvas)


def rows_of(backend, plan):
    """From a row to its image, as this very instance makes it."""
    pieces = backend.run(plan).pieces["image"]
    return {
        r: one for rows, some in pieces for r, one in zip(rows, backend.fetch(some), strict=True)
    }


def are_equal(found, expected):
    return found.keys() == expected.keys() and all(
        np.array_equal(found[row], expected[row]) for row in found
    )


class Unwaiting(TorchDispatchMode):
    """Fails at a copy between devices. Fake tensors themselves fail where a value is read."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = torch.utils._pytree.tree_leaves([args, kwargs, result])
        assert all(t.is_cuda for t in tensors if isinstance(t, torch.Tensor)), function
        return result


class FakeCard(Device):
    def __init__(self):
        super().__init__("cpu")
        self.place = torch.device("cuda:0")

    def send(self, array, dtype=None):
        return self.empty(*array.shape, dtype=torch_type(dtype or array.dtype))

    def send_joined(self, arrays):
        return self.empty(sum(array.size for array in arrays), dtype=torch_type(arrays[0].dtype))


def on_a_fake_card(plan):
    backend = backends.create("torch", "cpu")
    backend.device, backend.decoder = FakeCard(), None
    with FakeTensorMode(), Unwaiting():
        results = backend.run(plan)
    assert not results.failures and not results.on_host
    return results.pieces["image"]
