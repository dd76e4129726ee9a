"""How samples fill aspect-ratio buckets, and what fitting them costs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ingest.order.buckets import BucketShape, nearest


def fill_of(shapes: Sequence[BucketShape], sizes: np.ndarray) -> list[dict[str, Any]]:
    """Describes each bucket that holds any of these rows of height and width.

    `cropped` is the mean share of an image that is cut away, and `most_cropped` the largest.
    `enlarged` counts the images that are smaller than their bucket.
    """
    sizes = sizes[sizes[:, 0] > 0]
    bucket_of, found = nearest(shapes, sizes), []
    for bucket in np.unique(bucket_of).tolist():
        scales = shapes[bucket] / sizes[bucket_of == bucket]
        cropped = 1 - scales.min(axis=1) / scales.max(axis=1)
        found.append(
            {
                "shape": [*shapes[bucket]],
                "samples": len(scales),
                "cropped": float(cropped.mean()),
                "most_cropped": float(cropped.max()),
                "enlarged": int((scales.max(axis=1) > 1).sum()),
            }
        )
    return found
