"""A loader's statistics as Ray metrics, which Prometheus sees as `ray_ingest_*`."""

from collections.abc import Mapping
from typing import Any

from ray.util.metrics import Gauge

_EXPORTED = {
    "samples": "Real samples handed out",
    "images_per_second": "Samples a second, within epochs",
    "wait_share": "The share of its time that the trainer waited for data",
    "read_seconds": "Time spent reading, summed over workers",
    "decode_seconds": "Time spent decoding and augmenting, summed over workers",
    "transfer_seconds": "Time spent fetching and normalising batches",
    "device_share": "The share of samples that the torch or dali back end augmented alone",
}


class Metrics:
    def __init__(self) -> None:
        self._gauges = {
            name: Gauge(f"ingest_{name}", meaning, ("rank", "loader"))
            for name, meaning in _EXPORTED.items()
        }

    def set(self, stats: Mapping[str, Any], tags: dict[str, str]) -> None:
        for name, gauge in self._gauges.items():
            gauge.set(stats[name], tags)
