"""The `torch` back end's table. A kernel takes operations of one kind and their samples' stack."""

from collections.abc import Callable
from functools import partial
from typing import Any

from actors import operations as op
from actors.backends.plans import fusion
from actors.backends.plans.columns import Batched
from actors.backends.torch import colour, geometry, histograms, volumes, warps
from actors.backends.torch.stacks import Stack

BatchKernel = Callable[[Batched, Any], Stack]
KernelTable = dict[type[op.Operation], BatchKernel]

KERNELS: KernelTable = {
    fusion.Resample: geometry.resample,
    fusion.Pick: geometry.pick,
    op.Blur: geometry.blur,
    op.Erase: geometry.erase,
    op.Affine: warps.affine,
    op.BicubicAffine: partial(warps.affine, is_bicubic=True),
    op.Perspective: warps.perspective,
    op.Displace: warps.displace,
    op.LiftShadows: colour.lift_shadows,
    op.Permute: colour.permute,
    fusion.AddLevels: colour.add_levels,
    op.Deform: warps.deform,
    fusion.Blend: colour.blend,
    fusion.Hsv: colour.hsv,
    fusion.SetChannels: colour.levels,
    op.Solarize: colour.solarize,
    op.Posterize: colour.posterize,
    op.Sharpness: colour.sharpness,
    op.Autocontrast: histograms.autocontrast,
    op.Equalize: histograms.equalize,
    op.EqualizeGrey: histograms.equalize_grey,
    op.Zoom: volumes.zoom,
    op.Smooth: volumes.smooth,
    op.Intensity: volumes.intensity,
    fusion.Add: volumes.add,
}
