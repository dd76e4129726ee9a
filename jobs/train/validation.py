"""The scores of classifiers and segmenters, which do not depend on how ranks divide the samples."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import ingest
from jobs.train.engine import Engine


@dataclass(frozen=True)
class Answers:
    """A classifier's answers for the samples that were read and have a label.

    They are equal on all ranks.
    """

    samples: int
    ids: np.ndarray
    true: np.ndarray
    predicted: np.ndarray
    scores: np.ndarray
    losses: np.ndarray

    @classmethod
    def of(cls, engine: Engine, loader: ingest.Loader) -> "Answers":
        table = np.zeros((5, len(loader.source)))
        for batch in engine.batches(loader):
            ids, true, logits = engine.classify(batch)
            ids, true, logits = ids[ids >= 0], true[ids >= 0], logits[ids >= 0].astype(float)
            logs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
            losses = -logs[np.arange(len(ids)), true.clip(0)]
            table[:, ids] = np.ones(len(ids)), true, logits.argmax(1), np.exp(logs.max(1)), losses
        was_read, true, predicted, scores, losses = engine.summed(table)
        ids = np.flatnonzero((was_read > 0) & (true >= 0))
        classes = true[ids].astype(int), predicted[ids].astype(int)
        return cls(int(was_read.sum()), ids, *classes, scores[ids], losses[ids])

    def summary(self) -> dict[str, Any]:
        """Returns the accuracy and the loss, or None for both if an output was not finite."""
        has_score = len(self.ids) and np.isfinite(self.losses).all()
        return {
            "accuracy": float((self.true == self.predicted).mean()) if has_score else None,
            "val_loss": float(self.losses.mean()) if has_score else None,
            "val_samples": self.samples,
        }

    def confusion(self) -> list[list[int]]:
        """Returns (true, predicted, count) for each pair that occurs."""
        pairs, counts = np.unique(np.c_[self.true, self.predicted], axis=0, return_counts=True)
        return [*np.c_[pairs, counts].tolist()]

    def worst(self, count: int) -> np.ndarray:
        """Returns the rows of the mistakes that gave the true class the least probability."""
        wrong = np.flatnonzero(self.true != self.predicted)
        return wrong[np.argsort(-self.losses[wrong], kind="stable")[:count]]


def score_tags(engine: Engine, loader: ingest.Loader, tags: list[str]) -> dict[str, Any]:
    """Returns a multi-label classifier's scores. `accuracy` counts the images with every tag right.

    A tag that all images have, or none, has no average precision, since any answer would do.
    """
    table = np.zeros((len(loader.source), 1 + 2 * len(tags)), np.float32)
    for batch in engine.batches(loader):
        ids, true, logits = engine.classify(batch)
        table[ids[ids >= 0]] = np.c_[np.ones(len(ids)), true, logits][ids >= 0]
    table = engine.summed(table)
    true, logits = np.hsplit(table[table[:, 0] > 0, 1:].astype(float), 2)
    if not (len(true) and np.isfinite(logits).all()):
        return dict.fromkeys(("mean_average_precision", "accuracy", "val_loss")) | {
            "val_samples": len(true)
        }
    by_tag = {
        tags[tag]: _average_precision(true[:, tag], logits[:, tag])
        for tag in np.flatnonzero(np.ptp(true, 0))
    }
    return {
        "mean_average_precision": float(np.mean([*by_tag.values()])) if by_tag else None,
        "average_precision_by_class": by_tag,
        "accuracy": float(((logits > 0) == true).all(1).mean()),
        "val_loss": float((np.logaddexp(0, logits) - true * logits).mean()),
        "val_samples": len(true),
    }


def score_label_maps(engine: Engine, loader: ingest.Loader) -> dict[str, Any]:
    """Returns a segmenter's accuracy over the labelled pixels, and its mean IoU."""
    counts, samples = engine.counts(engine.batches(loader))
    totals = engine.summed(np.append(counts, samples))
    hits, predicted, true = totals[:-1].reshape(3, -1)
    union = predicted + true - hits
    return {
        "accuracy": float(hits.sum() / true.sum()) if true.any() else None,
        "mean_iou": float(np.mean(hits[union > 0] / union[union > 0])) if true.any() else None,
        "val_samples": int(totals[-1]),
    }


def overlap_counts(true: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Counts each class's hits, predictions and true labels, as three rows."""
    rows = true[true == predicted], predicted, true
    return np.array([np.bincount(values, minlength=classes) for values in rows])


def _average_precision(true: np.ndarray, scores: np.ndarray) -> float:
    """Returns the mean of the precisions at which the positives are found.

    Equal scores count together.
    """
    found_with = len(scores) - np.searchsorted(np.sort(scores), positives := scores[true > 0])
    hits = len(positives) - np.searchsorted(np.sort(positives), positives)
    return float((hits / found_with).mean())
