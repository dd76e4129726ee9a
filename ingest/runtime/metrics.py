"""A loader's statistics as Ray metrics, which Prometheus sees as `ray_ingest_*`."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from ray.util.metrics import Gauge

_EXPORTED = {
    "samples": "Real samples handed out",
    "images_per_second": "Samples a second, within epochs",
    "wait_share": "The share of its time that the trainer waited for data",
    "read_seconds": "Time spent reading, summed over workers",
    "decode_seconds": "Time spent decoding and augmenting, summed over workers",
    "transfer_seconds": "Time spent fetching and normalising batches",
}
_INTERVAL_SECONDS = 5


class Metrics:
    def __init__(self, rank: int, train: bool) -> None:
        self._tags = {"rank": str(rank), "loader": "train" if train else "eval"}
        self._gauges = {
            name: Gauge(f"ingest_{name}", meaning, tuple(self._tags))
            for name, meaning in _EXPORTED.items()
        }
        self._due = 0.0

    def offer(self, stats: Callable[[], Mapping[str, Any]], *, now: bool) -> None:
        if now or time.monotonic() > self._due:
            self._due, values = time.monotonic() + _INTERVAL_SECONDS, stats()
            for name, gauge in self._gauges.items():
                gauge.set(values[name], self._tags)
