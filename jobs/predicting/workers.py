"""Runs a classifier over batches of ids: in threads here, or in Ray tasks on GPUs or a cluster.

Each worker takes one stretch of the batches, so a shard is read by few of them.
"""

import math
import os
import queue
import sys
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

import ingest
from ingest.runtime import executors
from jobs.options import connect
from jobs.predicting.classifier import Classifier, Network
from jobs.predicting.progress import empty_rows

Answers = Generator[tuple[np.ndarray, list[ingest.SampleError]], None, None]
"""For each batch, its good rows and its bad samples."""


@dataclass(frozen=True)
class Threads:
    """The network releases the GIL, so this needs neither Ray nor a second copy of the model."""

    network: Network
    classifier: Classifier
    count: int
    usual_batch_size = 8  # its activations stay in a core's cache

    def answers(self, source: ingest.Source, batches: list[range], batch_size: int) -> Answers:
        results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        stopped = threading.Event()

        def work(ids: np.ndarray) -> None:
            for answer in _answers(self.network, self.classifier, source, ids, batch_size, "cpu"):
                results.put(answer)
                if stopped.is_set():
                    break

        with ThreadPoolExecutor(self.count) as threads:
            try:
                for ids in (stretches := _stretches(batches, self.count)):
                    threads.submit(work, ids).add_done_callback(results.put)
                for _ in stretches:
                    while not isinstance(result := results.get(), Future):
                        yield result
                    result.result()
            finally:
                stopped.set()


@dataclass(frozen=True)
class Tasks:
    """Ray runs a lost task again, and passes on only the answers that were still to come."""

    classifier: Classifier
    count: int
    device: str
    share: float
    """Of a GPU or CPU, for each."""

    @property
    def usual_batch_size(self) -> int:
        return 128 if self.device == "cuda" else Threads.usual_batch_size

    def answers(self, source: ingest.Source, batches: list[range], batch_size: int) -> Answers:
        import ray

        gpus, cpus = (self.share, 0) if self.device == "cuda" else (0, self.share)
        task = ray.remote(num_cpus=cpus, num_gpus=gpus)(_load_and_answer)
        shared = ray.put(self.classifier), ray.put(source)
        running = [
            task.remote(*shared, ids, batch_size, self.device)
            for ids in _stretches(batches, self.count)
        ]
        try:
            while running:
                (ready,), others = ray.wait(running)
                if (answer := next(ready, None)) is None:
                    running = others
                else:
                    running = [*others, ready]
                    yield ray.get(answer)
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), ingest.IngestError):
                raise cause from None
            raise ingest.ClusterError(f"{error}\nThe same command goes on from here") from None
        finally:
            for stream in running:
                ray.cancel(stream)


def choose(data: str, classifier: Classifier, device: str, asked: int | None) -> Threads | Tasks:
    may_have_gpus = device == "cuda" or (device == "auto" and os.path.exists("/dev/nvidiactl"))
    if not (_has_cluster() or may_have_gpus):
        import joblib  # its count heeds a container's quota

        return Threads(classifier.network("cpu"), classifier, asked or joblib.cpu_count())
    from ingest.runtime import cluster

    connect(data)
    found = cluster.survey()
    on_gpu = device == "cuda" or (device == "auto" and found.spare_gpus(real_only=True) >= 1)
    resource = "GPU" if on_gpu else "CPU"
    room = found.slots(resource, 1)
    if not (room or found.autoscales):
        raise ingest.ClusterError(f"predicting needs a {resource}: {found.arithmetic(resource)}")
    count = asked or max(room, 1)
    share = 1 if found.autoscales else math.floor(100 / math.ceil(count / room)) / 100
    return Tasks(classifier, count, "cuda" if on_gpu else "cpu", max(share, 0.1))


def _has_cluster() -> bool:
    if executors.is_in_process():
        return False
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return bool(is_connected or os.environ.get("RAY_ADDRESS"))


def _stretches(batches: list[range], count: int) -> list[np.ndarray]:
    ends = [len(batches) * worker // count for worker in range(count + 1)]
    return [np.concatenate(batches[start:end]) for start, end in pairwise(ends) if start < end]


def _load_and_answer(
    classifier: Classifier, source: ingest.Source, ids: np.ndarray, batch_size: int, device: str
) -> Iterator[Any]:
    network = classifier.network(device)
    yield from _answers(network, classifier, source, ids, batch_size, device)


def _answers(
    network: Network,
    classifier: Classifier,
    source: ingest.Source,
    ids: np.ndarray,
    batch_size: int,
    device: str,
) -> Answers:
    # A core decodes for itself. A GPU needs many cores, so it is fed by the usual pool.
    pool = ingest.Pool("cpu", workers=0) if device == "cpu" else None
    alone: dict[str, Any] = {"pool": pool, "rank": 0, "world_size": 1, "max_errors": len(ids)}
    reported, recipe = 0, classifier.recipe
    with ingest.Loader(source.select(ids), recipe, batch_size=batch_size, **alone) as loader:
        for index, logits in network(loader):
            is_good = index >= 0
            rows = _predictions(classifier, logits[is_good])
            rows["id"] = ids[index[is_good]]
            errors = [] if is_good.all() else loader.errors[reported:]
            reported += len(errors)
            yield rows, errors


def _predictions(classifier: Classifier, logits: np.ndarray) -> np.ndarray:
    """The score is the answer's probability: that of its class, or that all its tags are right."""
    if not np.isfinite(logits).all():
        raise ingest.ConfigError(
            f"--model {classifier.location} gives outputs that are not finite; train it again"
        )
    rows = empty_rows(len(logits), classifier.tags)
    rows["class"] = logits.argmax(1)
    if classifier.multi_label:
        rows["tags"] = np.exp(-np.logaddexp(0, -logits))
        rows["score"] = np.maximum(rows["tags"], 1 - rows["tags"]).prod(1)
    else:
        rows["score"] = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
    return rows
