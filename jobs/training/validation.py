"""A classifier's answer for each validation sample, and what follows from them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import ingest
from jobs.training.engine import Engine


@dataclass(frozen=True)
class Answers:
    """For the samples that were read and have a label. Equal on all ranks."""

    samples: int
    """That were read."""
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
        has_loss = len(self.ids) and np.isfinite(self.losses).all()
        return {
            "accuracy": float((self.true == self.predicted).mean()) if len(self.ids) else None,
            "val_loss": float(self.losses.mean()) if has_loss else None,
            "val_samples": self.samples,
        }

    def confusion(self) -> list[list[int]]:
        """(true, predicted, count) for each pair that occurs."""
        pairs, counts = np.unique(np.c_[self.true, self.predicted], axis=0, return_counts=True)
        return [*np.c_[pairs, counts].tolist()]

    def worst(self, count: int) -> np.ndarray:
        """The rows of the mistakes that gave the true class the least probability."""
        wrong = np.flatnonzero(self.true != self.predicted)
        return wrong[np.argsort(-self.losses[wrong], kind="stable")[:count]]
