"""The `torch` back end's table. A kernel takes operations of one kind and their samples' stack."""

from collections.abc import Callable
from functools import partial
from typing import Any

from actors import operations as op
from actors.backends.plans import lowering
from actors.backends.plans.columns import Batched
from actors.backends.torch import colour, geometry, histograms, volumes, warps
from actors.backends.torch.stacks import Stack

Kernel = Callable[[Batched, Any], Stack]
Table = dict[type[op.Operation], Kernel]

KERNELS: Table = {
    lowering.Resample: geometry.resample,
    lowering.Pick: geometry.pick,
    op.Blur: geometry.blur,
    op.Erase: geometry.erase,
    op.Affine: warps.affine,
    op.BicubicAffine: partial(warps.affine, is_bicubic=True),
    op.Perspective: warps.perspective,
    op.Displace: warps.displace,
    op.LiftShadows: colour.lift_shadows,
    op.Permute: colour.permute,
    lowering.AddLevels: colour.add_levels,
    op.Deform: warps.deform,
    lowering.Blend: colour.blend,
    lowering.Hsv: colour.hsv,
    lowering.Levels: colour.levels,
    op.Solarize: colour.solarize,
    op.Posterize: colour.posterize,
    op.Sharpness: colour.sharpness,
    op.Autocontrast: histograms.autocontrast,
    op.Equalize: histograms.equalize,
    op.EqualizeGrey: histograms.equalize_grey,
    op.Zoom: volumes.zoom,
    op.Smooth: volumes.smooth,
    op.Intensity: volumes.intensity,
    lowering.Add: volumes.add,
}
