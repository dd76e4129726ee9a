"""Dice on whole volumes, which the network sees in overlapping patches."""

from itertools import product
from typing import Any

import numpy as np

import ingest
from jobs.train.engine import Engine
from jobs.train.job import Job
from jobs.train.validation import overlap_counts

_SLICES_AT_ONCE = 8


def validate(job: Job, engine: Engine, loader: ingest.Loader) -> dict[str, Any]:
    """Returns the mean Dice over cases and foreground classes. A rightly absent class scores 1."""
    classes = len(job.classes)
    counts = np.zeros((len(loader.source), 3, classes), np.int64)
    for batch in loader:
        if batch["mask"][0]:
            true, predicted = batch["label"].ravel(), _segment(job, engine, batch["image"]).ravel()
            if true.max() >= classes:
                raise ingest.ConfigError(f"{batch['case'][0]} holds the label {true.max()}")
            counts[batch["index"][0]] = overlap_counts(true, predicted, classes)
    hits, predicted, true = engine.summed(counts).transpose(1, 0, 2)
    scores = np.divide(2 * hits, predicted + true, np.ones(hits.shape), where=predicted + true > 0)
    by_class = dict(zip(job.classes[1:], scores.mean(0)[1:].tolist(), strict=True))
    return {
        "dice": float(scores[:, 1:].mean()) if classes > 1 else None,
        "dice_by_class": by_class,
        "val_samples": int(true.any(1).sum()),
    }


def _segment(job: Job, engine: Engine, image: np.ndarray) -> np.ndarray:
    patch, sides = (_SLICES_AT_ONCE, *job.patch)[-3:], image.shape[1:4]
    lacking = [(0, max(0, side - whole)) for side, whole in zip(patch, sides, strict=True)]
    image = np.pad(image, [(0, 0), *lacking, (0, 0)])
    strides = [max(1, side // 2) for side in patch]
    if len(job.patch) == 2:  # slices do not see each other
        strides[0] = _SLICES_AT_ONCE
    windows = (
        [slice(at, at + side) for at in (*range(0, whole - side, stride), whole - side)]
        for whole, side, stride in zip(image.shape[1:], patch, strides, strict=False)
    )
    scores = np.zeros((*image.shape[1:4], len(job.classes)), np.float32)
    for window in product(*windows):
        scores[window] += engine.predict(np.ascontiguousarray(image[:, *window]))[0]
    return np.asarray(scores[tuple(map(slice, sides))].argmax(3))
