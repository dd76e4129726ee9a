"""The kernels of the `dali` back end: DALI's operators, where they match the `cpu` back end.

A kernel returns None to leave an operation to the `torch` back end. That choice may depend on the
operation's settings and on its sample's origin, but never on the rest of the batch.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
from nvidia.dali import fn, types

from actors import operations as op
from actors.backends.dali.decoder import DaliImages
from actors.backends.dali.graphs import Graph, Graphs
from actors.backends.plans import fusion
from actors.backends.plans.columns import Batched
from actors.backends.torch.geometry import check_fill
from actors.backends.torch.kernels import BatchKernel, KernelTable
from actors.backends.torch.stacks import PackedImages, Stack

_FILTERS = {"bilinear": types.INTERP_LINEAR, "bicubic": types.INTERP_CUBIC}
_GREY, _IDENTITY = np.array([op.GREY_WEIGHTS]), np.eye(3)


def resample(
    graphs: Graphs, resample: Batched, images: DaliImages | PackedImages | Stack
) -> Stack | None:
    # DALI's cubic is the antialiased one, with a = -0.5.
    is_known = resample.half_pixel and (resample.kernel == "bilinear" or resample.antialias)
    if isinstance(images, PackedImages) or not is_known:
        return None
    backwards, kept = resample.direction < 0, resample.kept
    return _run(
        graphs,
        (resampling, resample.kernel, resample.antialias),
        images,
        kept,
        window=np.hstack([resample.start, resample.before]),
        size=resample.after.astype(float),
        kept=np.hstack([resample.first - backwards * (kept - 1), kept]),
        flips=backwards,
    )


def resampling(kernel: str, antialias: bool, images: Any, size: Any, kept: Any, flips: Any) -> Any:
    images = fn.resize(images, size=size, interp_type=_FILTERS[kernel], antialias=antialias)
    return fn.flip(_cut(images, kept), vertical=flips[0], horizontal=flips[1])


def blend(graphs: Graphs, blend: Batched, images: Stack) -> Stack | None:
    if images.channels != 3:
        return None
    numbers = blend.own, blend.grey, blend.mean_grey, blend.mean_channel, images.sides.prod(1)
    own, grey, mean_grey, mean_channel, area = np.array(numbers)[..., None, None]
    matrices = {
        "pixel": own * _IDENTITY + grey * _GREY,
        "to_grey": _GREY / area,
        "from_grey": mean_grey * np.ones((3, 1)),
        "from_sums": mean_channel * _IDENTITY / area,
    }
    return _run(graphs, (blending,), images, images.sides, **matrices)


def blending(images: Any, pixel: Any, to_grey: Any, from_grey: Any, from_sums: Any) -> Any:
    """Blends colours by matrices, since `color_twist` has other definitions than ours."""
    # Sums of integers are exact, however the device divides the work.
    sums = fn.reductions.sum(images, axes=[0, 1], keep_dims=True, dtype=types.UINT64)
    sums = fn.cast(sums, dtype=types.FLOAT)
    grey = fn.cast(fn.coord_transform(sums, M=to_grey), dtype=types.UINT8)
    offset = fn.coord_transform(grey, M=from_grey) + fn.coord_transform(sums, M=from_sums)
    return fn.cast(fn.coord_transform(images, M=pixel) + offset, dtype=types.UINT8)


def blur(graphs: Graphs, blur: Batched, images: Stack) -> Stack | None:
    if not blur.mirrored:
        return None
    sides = np.column_stack([blur.height, blur.width])
    return _run(graphs, (blurring,), images, images.sides, sigma=blur.sigma[:, None], sides=sides)


def blurring(images: Any, sigma: Any, sides: Any) -> Any:
    return fn.gaussian_blur(images, sigma=sigma, window_size=sides)


def affine(graphs: Graphs, affine: Batched, images: Stack) -> Stack | None:
    if not affine.bilinear:  # DALI's nearest neighbours are others at ties
        return None
    matrix = np.array(affine.matrix, float)
    sides = np.column_stack([affine.height, affine.width])
    matrix[..., 2] += 0.5 - matrix[..., :2].sum(2) / 2  # its pixel centres lie at halves
    fill = check_fill(affine.fill, images).astype(float)[:, None, None]
    return _run(
        graphs, (warping,), images, sides, matrix=matrix, size=sides.astype(float), fill=fill
    )


def warping(images: Any, matrix: Any, size: Any, fill: Any) -> Any:
    """Warps with a fill of zero, since `warp_affine` has one fill for all samples and channels."""
    fill = fill.gpu() if images.device == "gpu" else fill
    moved = fn.warp_affine(images - fill, matrix=matrix, size=size, fill_value=0)
    return fn.cast(moved + fill, dtype=types.UINT8)


KERNELS: dict[type[op.Operation], Callable[[Graphs, Batched, Any], Stack | None]] = {
    fusion.Resample: resample,
    fusion.Blend: blend,
    op.Blur: blur,
    op.Affine: affine,
}


def table(graphs: Graphs, others: KernelTable) -> KernelTable:
    def kernel(kind: type[op.Operation], operations: Batched, images: Any) -> Stack:
        return KERNELS[kind](graphs, operations, images) or others[kind](operations, images)

    own: dict[type[op.Operation], BatchKernel] = {kind: partial(kernel, kind) for kind in KERNELS}
    return others | own


def _run(
    graphs: Graphs,
    graph: tuple[Graph, *tuple[Hashable, ...]],
    images: DaliImages | Stack,
    result: np.ndarray,
    window: np.ndarray | None = None,
    **numbers: np.ndarray,
) -> Stack:
    """Runs a graph on a window of each image. `result` gives the sides that it makes."""
    if isinstance(images, Stack):
        fed, channels = graphs.fed(images.pixels), images.channels
        window = np.hstack([0 * images.sides, images.sides]) if window is None else window
    else:
        fed, channels = images.listed(), 3
        window = window + images.regions[images.places] * [1, 1, 0, 0]
    inputs: dict[str, Any] = {
        name: np.ascontiguousarray(values, np.float32 if values.dtype.kind == "f" else np.int32)
        for name, values in {"window": window, **numbers}.items()
    }
    padded = graphs.run(unpadded, *graph, images=fed, **inputs)
    shape = len(result), *result.max(0).tolist(), channels
    if padded.shape()[0] != shape[1:]:  # the copy would run over
        raise RuntimeError(f"DALI made images of {padded.shape()[0]}, not of {shape[1:]}")
    return Stack(graphs.copied(padded, np.prod(shape)).view(shape), result, graphs.device)


def unpadded(graph: Graph, *settings: Hashable, images: Any, window: Any, **inputs: Any) -> Any:
    return fn.pad(graph(*settings, _cut(images, window), **inputs), axes=[0, 1])


def _cut(images: Any, window: Any) -> Any:
    return fn.slice(images, start=window[0:2], shape=window[2:4], axes=[0, 1])
