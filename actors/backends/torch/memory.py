"""Splits a block into parts that fit a bounded share of the device's memory."""

from collections.abc import Iterator

import numpy as np
import torch

from actors.backends.plans.device_plan import DevicePlan
from actors.backends.torch.decoder import MOST_IMAGES

_MOST_BYTES, _SHARE_OF_A_CARD, _BYTES_ON_THE_CPU = 4 << 30, 1 / 16, 1 << 30
# What the hungriest kernel holds for an RGB pixel of its result, and a resize's first pass.
_RESULT_BYTES, _FIRST_PASS_BYTES = 128, 40


def budget(place: torch.device) -> int:
    """Returns how many bytes of the device's memory one thread may use."""
    if place.type != "cuda":
        return _BYTES_ON_THE_CPU
    total = torch.cuda.get_device_properties(place).total_memory
    return min(_MOST_BYTES, int(total * _SHARE_OF_A_CARD))


def parts(plan: DevicePlan, rows: np.ndarray, most_bytes: int) -> Iterator[np.ndarray]:
    """Splits the rows into parts that each fit `most_bytes`, unless one row alone does not.

    Rows of like size go together, since a stack is padded to its largest image.
    """
    largest = np.zeros((len(plan.origins), 2), np.int64)
    np.maximum.at(largest, plan.chains.rows, plan.chains.largest)
    sizes = np.column_stack([largest, plan.regions[:, 2:].max(1)])

    def per_chain(sizes: np.ndarray) -> np.ndarray:
        height, width, source = sizes.T
        return np.asarray(height * (width * _RESULT_BYTES + source * _FIRST_PASS_BYTES))

    rows = rows[np.argsort(per_chain(sizes[rows]), kind="stable")]
    while len(rows):
        chains = plan.chains.counts[rows].cumsum()
        decoded = 3 * plan.sides[rows].prod(1).cumsum()
        needed = decoded + chains * per_chain(np.maximum.accumulate(sizes[rows]))
        count = max(1, np.count_nonzero((needed <= most_bytes) & (chains <= MOST_IMAGES)))
        yield np.sort(rows[:count])
        rows = rows[count:]
