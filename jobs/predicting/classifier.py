"""The classifier in a training run's folder. Its files are data: nothing in them is executed."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import xxhash

import ingest
from ingest import ConfigError
from jobs.outputs import Output
from jobs.training import checkpoints
from jobs.training.engine import FRAMEWORKS
from jobs.training.job import classifier_recipe

Answer = tuple[np.ndarray, np.ndarray]
"""A batch's sample ids, and its logits."""
Network = Callable[[ingest.Loader], Iterator[Answer]]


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

    @classmethod
    def read(cls, location: str) -> "Classifier":
        folder = Output.at(location)
        try:
            run, weights = checkpoints.best_in(folder)
            if run["recipe"] not in ("imagenet", "simclr") or run["mode"] == "pretrain":
                raise ConfigError(
                    f"--model {folder} is no classifier: it was trained with --recipe "
                    f"{run['recipe']}" + " --mode pretrain" * (run["mode"] == "pretrain")
                )
            if not all(map(find_spec, FRAMEWORKS[framework := run["framework"]])):
                raise ConfigError(f"{folder} needs {framework}: install the extra '{framework}'")
            classes = [*map(str, run["classes"])]
            recipe = classifier_recipe(run, train=False, layout="channels_last")
            network = run["model"], classes, run["size"], recipe, weights
            return cls(str(folder), framework, *network, bool(run["multi_label"]))
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"--model {folder} is damaged: {error!r:.200}") from None

    @property
    def tags(self) -> int:
        """How many probabilities a prediction has besides its score."""
        return len(self.classes) * self.multi_label

    def digest(self) -> str:
        """Saved progress is named after it, so the way it is made is a stored format."""
        recipe = repr(self.recipe).replace("dtype='float32', ", "")
        settings = json.dumps([self.model, self.classes, recipe] + ["tags"] * self.multi_label)
        return xxhash.xxh3_128_hexdigest(settings.encode() + self.weights)

    def network(self, device: str) -> Network:
        """Several threads may run it at once. Each then keeps one core busy."""
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        adapter = import_module(f"jobs.predicting.{self.framework}_network")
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
