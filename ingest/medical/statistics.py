"""The spacing, patch and CT range of a task that is not one of the known ten."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ingest.errors import SourceError
from ingest.medical.nifti import VoxelGrid
from ingest.medical.preparation import CtRange, is_anisotropic, resampled_sides

_MOST_LEVELS = 1 << 22
_LONGEST_SIDE = {2: 512, 3: 128}


class Histogram(NamedTuple):
    """Distinct intensities in order, and how often each occurs."""

    values: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, counts: np.ndarray | None = None) -> "Histogram":
        """Counts the values. More than `_MOST_LEVELS` distinct ones are rounded to 14 bits."""
        distinct, where = np.unique(values.astype(np.float32), return_inverse=True)
        if len(distinct) > _MOST_LEVELS:
            mantissas, exponents = np.frexp(distinct)
            coarse = np.ldexp(np.round(mantissas * 2**14) / 2**14, exponents)
            distinct, merged = np.unique(coarse, return_inverse=True)
            where = merged[where]
        return cls(distinct, np.bincount(where, counts, len(distinct)))


def target_spacing(geometries: Sequence[VoxelGrid]) -> list[float]:
    spacings = np.array([geometry.spacing for geometry in geometries])
    target = np.median(spacings, axis=0)
    if is_anisotropic(target):
        coarsest = target.argmax()
        target[coarsest] = np.percentile(spacings[:, coarsest], 10)
    return list(map(float, target))


def usual_patch(geometries: Sequence[VoxelGrid], spacing: Sequence[float]) -> list[int]:
    """Returns the median resampled volume, in multiples of 8."""
    sides = np.median([resampled_sides(g.sides, g.spacing, spacing) for g in geometries], axis=0)
    dim = len(spacing)
    return [int(np.clip(side // 8 * 8, 8, _LONGEST_SIDE[dim])) for side in sides[-dim:]]


def ct_range(cases: Iterable[Histogram]) -> CtRange:
    values, counts = np.empty(0), np.empty(0)
    for case in cases:
        values, counts = Histogram.of(
            np.append(values, case.values), np.append(counts, case.counts)
        )
    if not len(values):
        raise SourceError("no training voxel has a label above 0, so the CT range is unknown")
    values, ends = values.astype(float), counts.cumsum()

    def quantile(share: float) -> float:
        place = share * (ends[-1] - 1)
        below, above = values[ends.searchsorted([np.floor(place), np.ceil(place)], "right")]
        return float(below + (above - below) * (place % 1))

    mean = float(np.average(values, weights=counts))
    std = float(np.average((values - mean) ** 2, weights=counts) ** 0.5)
    return CtRange(quantile(0.005), quantile(0.995), mean, std)
