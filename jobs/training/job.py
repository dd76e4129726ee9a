"""What a training run is asked to do."""

from dataclasses import dataclass
from typing import Any, Literal

import ingest
from jobs.options import make_recipe

Task = Literal["classify", "contrast", "segment"]
PEAK_LEARNING_RATE, WEIGHT_DECAY = 2e-3, 0.05
FEATURES, PROJECTION, TEMPERATURE = 256, 128, 0.2
"""Of contrastive pre-training."""


@dataclass(frozen=True)
class Job:
    train: ingest.Source
    validation: ingest.Source | None
    classes: list[str]
    framework: str
    recipe: str
    mode: str | None
    size: int
    batch_size: int
    seed: int
    max_errors: int
    pool: ingest.Pool
    model: str
    epochs: int
    checkpoint_every: int | None
    output: str | None
    initial_weights: bytes | None = None
    """A pre-trained model's file. As bytes, since other nodes may not see it."""

    @property
    def task(self) -> Task:
        if self.recipe == "ade20k":
            return "segment"
        return "contrast" if self.mode == "pretrain" else "classify"

    def loader(
        self, source: ingest.Source, *, train: bool, rank: int, world_size: int
    ) -> ingest.Loader:
        layout = "channels_first" if self.framework == "torch" else "channels_last"
        options: dict[str, Any] = {"mode": self.mode} if self.mode else {}
        return ingest.Loader(
            source,
            make_recipe(self.recipe, self.size, train=train, layout=layout, **options),
            batch_size=self.batch_size,
            seed=self.seed,
            max_errors=self.max_errors,
            pool=self.pool,
            rank=rank,
            world_size=world_size,
        )
