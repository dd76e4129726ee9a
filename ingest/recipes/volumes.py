"""nnU-Net's patches, as NVIDIA's TensorFlow example draws them."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from actors import operations as op
from actors.kinds import Settings, Volume
from actors.kinds.schema import LABEL, Schema
from actors.kinds.volume_labels import VoxelIndices
from actors.operations import Canvas, Operation, Sides
from ingest import arguments, transforms
from ingest.errors import ConfigError
from ingest.recipes.recipe import Layout, Recipe
from ingest.transforms.base import SampleTransform, Size, Transform
from ingest.transforms.rng import Rng

_RARELY = 0.15
_MOST_PATCH_VOXELS = 1 << 28


def nnunet(
    *,
    train: bool = True,
    dim: int | None = None,
    patch_size: Sequence[int] | None = None,
    slices: int = 1,
    oversampling: float = 0.33,
    benchmark: bool = False,
    bench_steps: int = 200,
    layout: Layout = "channels_last",
) -> Recipe:
    """Returns nnU-Net's recipe for prepared volumes.

    Training takes patches that favour the foreground, with zoom, flips, noise, blur and changes of
    intensity. Evaluation takes whole volumes.

    Args:
        train: Whether to augment, and to let a loader shuffle.
        dim: The network's dimensions, 2 or 3. The default is the prepared folder's.
        patch_size: The sides of a patch. The default is the prepared folder's.
        slices: How many adjacent slices make a sample in 2D.
        oversampling: The share of the patches that are drawn around some foreground.
        benchmark: Whether to give centre crops instead, in order.
        bench_steps: The steps of an epoch with `benchmark`.
        layout: "channels_first" or "channels_last".

    Raises:
        ConfigError: An argument is wrong.

    >>> cases = ingest.open("data/04_3d_tf2")  # made by `ingest prepare`
    >>> ingest.recipes.nnunet(patch_size=[16, 16, 16])(cases[0])["image"].shape
    (16, 16, 16, 1)
    """
    oversampling = arguments.number("oversampling", oversampling, 0, 1)
    bench_steps = arguments.integer("bench_steps", bench_steps, least=1)
    steps: list[Transform] = [WholeVolume(dim, patch_size, slices)]
    if arguments.flag("benchmark", benchmark):
        steps = [CentrePatch(dim, patch_size, slices)]
    elif train:
        steps = [BiasedPatch(dim, patch_size, slices, oversampling), RandomZoom(), RandomMirrors()]
        steps += [RandomNoise(), RandomSmoothing(), RandomIntensity()]
    steps.append(transforms.ConvertLabelMap("uint8"))
    recipe = Recipe(steps, train=train and not benchmark, layout=layout)
    recipe.usual_steps = bench_steps if benchmark else None
    return recipe


class VolumeTransform(SampleTransform):
    takes = ("volumes",)


class WholeVolume(VolumeTransform):
    """Takes the whole volume. As a recipe's first step, it knows the network's dimensions."""

    def __init__(self, dim: int | None, patch_size: Sequence[int] | None, slices: int) -> None:
        self.dim = arguments.choice("dim", dim, (None, 2, 3))
        self.slices = arguments.integer("slices", slices, least=1)
        self.patch_size: tuple[int, ...] = ()
        if patch_size is not None:
            self._adopt(patch_size)

    def _adopt(self, patch_size: Any) -> None:
        lengths = [self.dim] if self.dim else [2, 3]
        if not isinstance(patch_size, list | tuple) or len(patch_size) not in lengths:
            wanted = " or ".join(map(str, lengths))
            raise ConfigError(f"patch_size must have {wanted} sides, not be {patch_size!r}")
        self.patch_size = tuple(arguments.integer("patch_size", n, least=1) for n in patch_size)
        self.dim = len(patch_size)
        if self.dim == 3 and self.slices != 1:
            raise ConfigError("slices is for 2D; in 3D, patch_size gives the depth")
        if np.prod(self._sides, dtype=float) > _MOST_PATCH_VOXELS:
            raise ConfigError(f"a patch may have {_MOST_PATCH_VOXELS:,} voxels, not {self._sides}")

    @property
    def _sides(self) -> Sides:
        return (self.slices, *self.patch_size)[-3:]

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        yield from ()

    def configure(self, settings: Settings) -> Settings:
        is_after_slices = self.dim == 2 and settings.channel_axis == 1
        return replace(settings, channel_axis=2) if is_after_slices else settings

    def bound(self, schema: Schema, classes: int) -> Self:
        if self.patch_size or not isinstance(schema.lead, Volume):
            return self
        prepared = schema.lead.patch
        if self.dim not in (None, len(prepared)):
            raise ConfigError(
                f"the volumes were prepared in {len(prepared)}D; for dim={self.dim}, "
                "give a patch_size or prepare them again"
            )
        bound = copy.copy(self)
        bound._adopt(prepared)
        return bound


class _Patch(WholeVolume):
    moves_pixels = True

    @property
    def fixed_size(self) -> Size:
        return self._sides


class CentrePatch(_Patch):
    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        canvas.planar = self.dim == 2
        starts = (int((n - side) / 2) for n, side in zip(canvas.sides, self._sides, strict=True))
        yield op.Window(tuple(starts), self._sides)


class BiasedPatch(_Patch):
    is_random = True

    def __init__(
        self, dim: int | None, patch_size: Sequence[int] | None, slices: int, oversampling: float
    ) -> None:
        super().__init__(dim, patch_size, slices)
        self.oversampling = oversampling

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        canvas.planar = self.dim == 2
        region = [0, 0, 0, *canvas.sides]
        labels = canvas.followers.get(LABEL)
        boxes = labels.boxes if isinstance(labels, VoxelIndices) else np.empty((0, 7))
        if rng.happens(self.oversampling) and len(boxes):
            present = np.unique(boxes[:, 0])
            parts = boxes[boxes[:, 0] == present[rng.integer(0, len(present) - 1)]]
            region = parts[rng.integer(0, len(parts) - 1), 1:].tolist()
        starts = []
        for axis, (whole, side) in enumerate(zip(canvas.sides, self._sides, strict=True)):
            low, high = sorted((region[axis], region[axis + 3] - side))
            if whole < side:
                starts.append(-((side - whole) // 2))
            else:
                starts.append(rng.integer(max(low, 0), min(high, whole - side)))
        yield op.Window(tuple(starts), self._sides)


class RandomZoom(VolumeTransform):
    is_random = moves_pixels = keeps_size = True

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        if rng.happens(_RARELY):
            scale = rng.uniform(0.7, 1)
            depth, height, width = (round(scale * side) for side in canvas.sides)
            yield op.Zoom((canvas.sides[0] if canvas.planar else depth, height, width))


class RandomMirrors(VolumeTransform):
    is_random = moves_pixels = keeps_size = True

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        axes = (2, 1) if canvas.planar else (2, 1, 0)
        yield from (op.Mirror(axis) for axis in axes if rng.happens(0.5))


class RandomNoise(VolumeTransform):
    is_random = True

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        if rng.happens(_RARELY):
            yield op.Noise(rng.uniform(0, 0.3), rng.generator())


class RandomSmoothing(VolumeTransform):
    is_random = True

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        if rng.happens(_RARELY):
            yield op.Smooth(rng.uniform(0.5, 1.5), canvas.planar)


class RandomIntensity(VolumeTransform):
    is_random = True

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        if rng.happens(_RARELY):
            yield op.Intensity(rng.uniform(0.7, 1.3), rng.uniform(0.65, 1.5))
