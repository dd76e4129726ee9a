"""What a training run is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import ingest
from ingest.extend import Volume
from ingest.tools import Output
from jobs.flags.loading import make_recipe
from jobs.train.labels import UNLABELLED

Objective = Literal["classify", "contrast", "segment", "volume"]
PEAK_LEARNING_RATE, FINE_TUNING_RATE, WEIGHT_DECAY = 2e-3, 2e-4, 0.05
FEATURES, PROJECTION, TEMPERATURE = 256, 128, 0.2
UNET_WIDTHS, UNET_GROUPS = (24, 48, 96), 8


@dataclass(frozen=True)
class Job:
    train: ingest.Source
    validation: ingest.Source | None
    test: ingest.Source | None
    classes: list[str]
    multi_label: bool
    ignores_zero: bool
    framework: str
    recipe: str
    mode: str | None
    size: Any
    """The images' side. For volumes it is None, unless it replaces the prepared patch size."""
    batch_size: int
    trainers: tuple[int, int]
    seed: int
    max_errors: int
    pool: ingest.Pool
    model: str
    epochs: int
    checkpoint_every: int | None
    output: Output | None
    """The run's folder, or None if the trainers cannot see it and send their files instead."""
    inputs: dict[str, Any] = field(default_factory=dict)
    """Digests of the data and the weights, and the numbers that a continued run must share."""
    keeps_its_samples: bool = False
    """Whether the run began before copies were kept apart, and so keeps its training set."""
    initial_weights: bytes | None = None
    """A pre-trained model's file, as bytes, since other nodes may not see it."""
    seen: bytes = b""
    """The digests of the images that those weights were trained on."""
    preprocessing: dict[str, Any] | None = None
    learning_rate: float | None = None

    @property
    def is_pretrained(self) -> bool:
        return self.preprocessing is not None

    @property
    def peak_learning_rate(self) -> float:
        return self.learning_rate or (
            FINE_TUNING_RATE if self.is_pretrained else PEAK_LEARNING_RATE
        )

    @property
    def task(self) -> Objective:
        if self.recipe == "ade20k":
            return "segment"
        if self.recipe == "nnunet":
            return "volume"
        return "contrast" if self.mode == "pretrain" else "classify"

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.trainers[1]

    @property
    def is_elastic(self) -> bool:
        return self.trainers[0] < self.trainers[1]

    @property
    def patch(self) -> tuple[int, ...]:
        lead = self.train.schema.lead
        assert isinstance(lead, Volume)
        return tuple(self.size or side for side in lead.patch)

    @property
    def channels(self) -> int:
        return lead.channels if isinstance(lead := self.train.schema.lead, Volume) else 3

    def loader(
        self, source: ingest.Source, *, train: bool, rank: int, world_size: int
    ) -> ingest.Loader:
        is_first = self.framework == "torch" and self.task != "volume"
        layout = "channels_first" if is_first else "channels_last"
        if self.task in ("classify", "contrast"):
            recipe = classifier_recipe(vars(self), train=train, layout=layout)
        elif self.task == "segment":
            recipe = self._segmenter_recipe(source, train, layout)
        else:
            recipe = make_recipe(self.recipe, self.size, source, train=train, layout=layout)
        size = 1 if self.task == "volume" else self.batch_size
        return ingest.Loader(
            source,
            recipe,
            batch_size=None if train else size,
            global_batch_size=self.global_batch if train else None,
            seed=self.seed,
            max_errors=self.max_errors,
            pool=self.pool,
            rank=rank,
            world_size=world_size,
        )

    def _segmenter_recipe(self, source: ingest.Source, train: bool, layout: Any) -> ingest.Recipe:
        """Returns a recipe that pads label maps with a value that is no class."""
        options = {"train": train, "layout": layout, "ignore_background": self.ignores_zero}
        recipe = make_recipe(self.recipe, self.size, source, **options)
        if self.ignores_zero:
            return recipe
        padding = ingest.transforms.ConvertLabelMap(ignore_index=max(UNLABELLED, len(self.classes)))
        return ingest.Recipe([*recipe.steps, padding], train=train, layout=layout)


def classifier_recipe(settings: Mapping[str, Any], *, train: bool, layout: Any) -> ingest.Recipe:
    """Makes a classifier's recipe from a job's fields or a saved run's, which are the same."""
    if settings["preprocessing"]:
        return ingest.recipes.pretrained(settings["preprocessing"], train=train, layout=layout)
    size = settings["size"]
    if settings["recipe"] == "simclr":
        return ingest.recipes.simclr(train=train, mode=settings["mode"], size=size, layout=layout)
    return ingest.recipes.imagenet(train=train, size=size, layout=layout)
