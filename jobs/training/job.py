"""What a training run is asked to do."""

from dataclasses import dataclass

import ingest
from jobs.options import RECIPES


@dataclass(frozen=True)
class Job:
    train: ingest.Source
    validation: ingest.Source | None
    recipe: str
    size: int
    batch_size: int
    seed: int
    max_errors: int
    pool: ingest.Pool
    model: str
    epochs: int
    checkpoint_every: int | None
    output: str | None

    @property
    def classes(self) -> list[str]:
        return self.train.classes or []

    def loader(
        self, source: ingest.Source, *, train: bool, rank: int, world_size: int
    ) -> ingest.Loader:
        return ingest.Loader(
            source,
            RECIPES[self.recipe](train=train, size=self.size),
            batch_size=self.batch_size,
            seed=self.seed,
            max_errors=self.max_errors,
            pool=self.pool,
            rank=rank,
            world_size=world_size,
        )
