"""A loader's statistics as Ray metrics, which Prometheus sees as `ray_ingest_*`."""

from collections.abc import Mapping
from typing import Any

from ray.util.metrics import Gauge

from ingest.stats import BOTTLENECKS

_EXPORTED = {
    "samples": "Real samples handed out",
    "skipped": "Bad samples skipped",
    "images_per_second": "Samples a second, within epochs",
    "recent_images_per_second": "Samples a second, over the latest batches",
    "wait_share": "The share of its time that the trainer waited for data",
    "recent_wait_share": "The share of its time that the trainer waited for the latest batches",
    "stalled_seconds": "How long the trainer has been waiting for a batch that has not come",
    "read_seconds": "Time spent reading, summed over workers",
    "decode_seconds": "Time spent decoding and augmenting, summed over workers",
    "transfer_seconds": "Time spent fetching and normalising batches",
    "device_share": "The share of samples that the torch or dali back end augmented alone",
}
_TAGS = "rank", "loader"


class Metrics:
    def __init__(self) -> None:
        self._gauges = {
            name: Gauge(f"ingest_{name}", meaning, _TAGS) for name, meaning in _EXPORTED.items()
        }
        self._bottleneck = Gauge("ingest_bottleneck", "1 for the slowest stage", (*_TAGS, "stage"))

    def set(self, stats: Mapping[str, Any], tags: dict[str, str]) -> None:
        for name, gauge in self._gauges.items():
            gauge.set(stats[name], tags)
        for stage in BOTTLENECKS:
            self._bottleneck.set(int(stats["bottleneck"] == stage), {**tags, "stage": stage})
