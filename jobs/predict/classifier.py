"""The classifier in a training run's folder. Its files are data: nothing in them is executed."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import xxhash

import ingest
from ingest import ConfigError
from ingest.tools import Output
from jobs.predict.progress import empty_rows
from jobs.train import checkpoints
from jobs.train.engine import FRAMEWORKS
from jobs.train.job import classifier_recipe

Network = Callable[[Any], np.ndarray]
"""Gives the logits of B,H,W,C images."""


@dataclass(frozen=True)
class Classifier:
    location: str
    framework: str
    model: str
    classes: list[str]
    size: int
    recipe: ingest.Recipe
    weights: bytes
    multi_label: bool
    settings: dict[str, Any]

    @classmethod
    def read(cls, location: str) -> "Classifier":
        folder = Output.at(location)
        try:
            run, weights = checkpoints.trained_at(folder)
            if run["recipe"] not in ("imagenet", "simclr") or run["mode"] == "pretrain":
                mode = " --mode pretrain" if run["mode"] == "pretrain" else ""
                raise ConfigError(
                    f"--model {folder} is no classifier: it was trained with --recipe "
                    f"{run['recipe']}{mode}"
                )
            if not all(map(find_spec, FRAMEWORKS[framework := run["framework"]])):
                raise ConfigError(f"{folder} needs an extra: pip install 'ray-ingest[{framework}]'")
            classes = [*map(str, run["classes"])]
            recipe = classifier_recipe(run, train=False, layout="channels_last")
            network = run["model"], classes, run["size"], recipe, weights
            return cls(str(folder), framework, *network, bool(run["multi_label"]), run)
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"--model {folder} is damaged: {error!r:.200}") from None

    @property
    def tags(self) -> int:
        """How many probabilities a prediction has besides its score."""
        return len(self.classes) if self.multi_label else 0

    def digest(self) -> str:
        """Returns a digest of the model.

        Saved progress is named after it, so it must not change.
        """
        recipe = repr(self.recipe).replace("dtype='float32', ", "")
        tags = ["tags"] if self.multi_label else []
        settings = json.dumps([self.model, self.classes, recipe, *tags])
        return xxhash.xxh3_128_hexdigest(settings.encode() + self.weights)

    def predictor(self, device: Any, workers: int | None) -> ingest.Predictor:
        """Returns a predictor whose output `rows` holds each image's answer, without its id."""
        framework: Any = "torch" if self.framework == "torch" else "numpy"
        return ingest.Predictor(
            self._load, self.recipe, framework=framework, device=device, workers=workers
        )

    def _load(self, device: str) -> Callable[[dict[str, Any]], dict[str, np.ndarray]]:
        network = self.network(device)
        return lambda batch: {"rows": self._answers(network(batch["image"]))}

    def _answers(self, logits: np.ndarray) -> np.ndarray:
        """Returns the answers, scored by the probability of the class, or of all tags at once."""
        if not np.isfinite(logits).all():
            raise ConfigError(
                f"--model {self.location} gives outputs that are not finite; train it again"
            )
        rows = empty_rows(len(logits), self.tags)
        rows["class"] = logits.argmax(1)
        if self.multi_label:
            rows["tags"] = np.exp(-np.logaddexp(0, -logits))
            rows["score"] = np.maximum(rows["tags"], 1 - rows["tags"]).prod(1)
        else:
            rows["score"] = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
        return rows

    def network(self, device: str) -> Network:
        """Loads the network. Several threads may run it at once, each on one core."""
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        adapter = import_module(f"jobs.predict.{self.framework}_network")
        try:
            network: Network = adapter.load(self, device)
        except ingest.IngestError:
            raise
        except Exception as error:
            raise ConfigError(
                f"--model {self.location} does not hold plain weights of {self.model}: "
                f"{error!r:.200}"
            ) from None
        return network
