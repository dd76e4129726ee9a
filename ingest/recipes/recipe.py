"""`Recipe`, a list of transforms."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, Literal, cast, get_args

import numpy as np

from actors import blocks
from actors.kinds import Settings
from actors.kinds.schema import Schema
from ingest import arguments
from ingest.errors import ConfigError
from ingest.order import hashing
from ingest.order.buckets import BucketShape, checked_shapes
from ingest.pipeline import partners
from ingest.pipeline.bound import BoundRecipe
from ingest.pipeline.pipeline import Pipeline
from ingest.pipeline.tickets import TicketWriter
from ingest.sources.sample import encode
from ingest.sources.video import clip_rows
from ingest.transforms import Normalize, Transform
from ingest.transforms.base import (
    ANY_SAMPLES,
    SampleTransform,
    TrainerTransform,
    any_foreign,
    flattened,
    is_foreign,
)
from ingest.transforms.foreign import translate
from ingest.transforms.geometry.buckets import with_buckets
from ingest.transforms.objects import BoxLimit

Layout = Literal["channels_first", "channels_last"]
_RECIPE_FOR = {
    "images": "a recipe for images, or prepare volumes with `ingest prepare`",
    "volumes": "ingest.recipes.nnunet()",
    "videos": "ingest.recipes.video(), or steps that work on each frame",
    "features": "ingest.Recipe([])",
}


class Recipe:
    """What happens to each sample. Without `Normalize`, images arrive as uint8.

    Args:
        steps: A list of transforms, or one. They may be torchvision's, timm's or albumentations'.
        train: It sets a loader's defaults. True shuffles and drops a last step that is not full,
            and False does neither. Without it, a loader shuffles, and drops that step only if a
            transform is random.
        exif: Whether to apply the orientation that a photograph records.
        layout: "channels_first" or "channels_last".
        cache: Whether a rank keeps the encoded samples that it has read in its memory.
        reduced_decode: Whether to decode a JPEG at 1/2, 1/4 or 1/8 where the first resize shrinks
            it that much. That is faster for large photographs, but gives other pixels, and works
            on the CPU alone.
        pixels: "rgb" makes every file 8-bit RGB, and "stored" keeps its channels and number type.

    Raises:
        ConfigError: A step is no transform, or stands in the wrong place.

    >>> augment = ingest.Recipe([T.RandomResizedCrop(64), T.RandomHorizontalFlip()])
    >>> image = augment(source[0], seed=0, epoch=3)["image"]
    >>> print(image.shape, image.dtype)
    (3, 64, 64) uint8
    """

    def __init__(
        self,
        steps: Iterable[Any] | Callable[..., Any],
        *,
        train: bool | None = None,
        exif: bool = True,
        layout: Layout = "channels_first",
        cache: bool = False,
        reduced_decode: bool = False,
        pixels: Literal["rgb", "stored"] = "rgb",
    ) -> None:
        self.pixels = arguments.choice("pixels", pixels, ("rgb", "stored"))
        self._written = _listed(steps)
        self.steps = self._written
        if any_foreign(self._written):
            self.steps = translate(self._written, is_8_bit=pixels == "rgb").steps
        self.train = train is None or arguments.flag("train", train)
        is_random = any(step.is_random for step in self.steps)
        self.drops_last = is_random if train is None else self.train
        """Whether a loader that shuffles leaves out a last step that is not full."""
        self.exif = arguments.flag("exif", exif)
        self.layout = arguments.choice("layout", layout, get_args(Layout))
        self.cache = arguments.flag("cache", cache)
        self.reduced_decode = arguments.flag("reduced_decode", reduced_decode)
        _check_order(self.steps)
        self.usual_last: Literal["short", "pad"] = "short"
        self.usual_steps: int | None = None

    def __repr__(self) -> str:
        return (
            f"Recipe({list(self.steps)}, train={self.train}, exif={self.exif}, "
            f"layout={self.layout!r})"
        )

    def __call__(
        self,
        sample: Mapping[str, Any],
        *,
        seed: int = 0,
        epoch: int = 0,
        buckets: Sequence[BucketShape] | None = None,
    ) -> dict[str, Any]:
        """Returns the row that a loader gives for a sample, bit for bit, but mixed with no other.

        Args:
            sample: What `source[i]` gives, or a dict with `image` and `index`.
            seed: The loader's seed.
            epoch: The loader's epoch.
            buckets: The loader's buckets, if it has any.

        Raises:
            ConfigError: The recipe does not fit the sample.
            SampleError: The sample is bad.
        """
        takes = {kind for kind in ANY_SAMPLES if all(step.works_on(kind) for step in self.steps)}
        encoded, origin = encode(sample, takes)
        seed, epoch = arguments.integer("seed", seed), arguments.integer("epoch", epoch, least=0)
        bound = self.bind(origin.schema, origin.classes, buckets=checked_shapes(buckets))
        encoded = clip_rows.of_sample(encoded, bound.settings.clips)
        keys = hashing.augmentation_keys(seed, epoch, np.array(encoded["index"]))
        if bound.partners:
            if origin.entry is None:
                raise ConfigError(
                    "a mosaic finds its partners only from source[i] itself, not a copy"
                )
            catalog, i = origin.entry
            ticket = TicketWriter(catalog, bound.partners)(np.array([i]), keys)
            encoded = encoded.append_column(
                blocks.PARTNERS, partners.read(catalog.reader(), ticket)
            )
        return Pipeline(bound).sample(encoded.append_column(blocks.KEY, [keys]), origin.name)

    def bind(
        self,
        schema: Schema,
        classes: int = 0,
        max_boxes: int | None = None,
        buckets: Sequence[BucketShape] = (),
    ) -> BoundRecipe:
        """Fits the steps to a source with this schema and so many named classes.

        It raises a `ConfigError` that says why they do not fit.
        """
        axis = -1 if self.layout == "channels_last" else 1
        steps: Sequence[Transform] = self.steps
        as_stored = self.pixels == "stored"
        if schema.followers and not schema.has_objects and any_foreign(self._written):
            steps = translate(self._written, is_8_bit=not as_stored, has_label_map=True).steps
        _check_fit(steps, schema)
        steps = with_buckets([step.bound(schema, classes) for step in steps], buckets, self.train)
        if schema.unmovable and any(step.moves_pixels for step in steps):
            raise ConfigError(
                f"the recipe moves pixels, and {schema.unmovable[0]!r} cannot follow them. "
                "Open the data with box_format= if these are a dataset object's boxes, or with "
                "label= if it is a label map of integers. Otherwise leave it out with columns= or "
                "label=False, or let one Map move both it and the image"
            )
        settings = Settings(self.train, self.exif, self.reduced_decode, axis, as_stored=as_stored)
        for step in steps:
            schema = step.extended(schema)
            settings = step.configure(settings)
        early = cast(list[SampleTransform], [*takewhile(lambda s: not _runs_in_trainer(s), steps)])
        late = [step for step in steps[len(early) :] if step.erases or step.mixes]
        if max_boxes is not None:
            if not schema.has_objects:
                raise ConfigError("max_boxes pads boxes, but the source has none")
            settings = replace(
                settings, max_boxes=arguments.integer("max_boxes", max_boxes, least=1)
            )
            early.append(BoxLimit(max_boxes))
        return BoundRecipe(schema, settings, early, late)


def _check_fit(steps: Sequence[Transform], schema: Schema) -> None:
    """Refuses steps that cannot work on samples of this schema."""
    held = schema.lead.samples
    for step in steps:
        if not step.works_on(held):
            raise ConfigError(
                f"{type(step).__name__} works on {step.takes[0]}, but the source holds "
                f"{held}; use {_RECIPE_FOR.get(held, f'a recipe for {held}')}"
            )
        if step.mixes and schema.has_objects:
            raise ConfigError(f"{type(step).__name__} cannot mix boxes; use Mosaic")
    if held == "videos" and not any(step.picks_frames for step in steps):
        raise ConfigError(
            "the source holds videos, so the recipe's first step must be RandomClip or "
            "UniformClips, as in ingest.recipes.video()"
        )


def _listed(steps: Any) -> tuple[Any, ...]:
    is_one = callable(steps) or isinstance(steps, Transform) or not isinstance(steps, Iterable)
    listed = (steps,) if is_one else tuple(steps)
    for step in listed:
        if not (isinstance(step, SampleTransform | TrainerTransform) or is_foreign(step)):
            raise ConfigError(
                f"{step!r:.80} is not a transform of ingest.transforms, torchvision, timm or "
                "albumentations; wrap a function in ingest.transforms.Map"
            )
    return tuple(flattened(listed))


def _runs_in_trainer(step: Transform) -> bool:
    return isinstance(step, TrainerTransform) or step.mixes


def _check_order(steps: Sequence[Transform]) -> None:
    for at, step in enumerate(steps):
        name = type(step).__name__
        last = next(filter(_runs_in_trainer, steps[:at]), None)
        is_early = any(isinstance(later, Normalize) for later in steps[at:])
        if last and not _runs_in_trainer(step) and (is_early or not step.erases):
            raise ConfigError(
                f"{name} cannot follow {type(last).__name__}, which runs last, "
                "on the trainer's device; move it before"
            )
        if (step.takes_partners or step.picks_frames) and at:
            raise ConfigError(f"{name} must be a recipe's first step")
        if step.is_single and any(
            isinstance(s, type(step)) or isinstance(step, type(s)) for s in steps[:at]
        ):
            raise ConfigError(f"{name} cannot follow {name}")
        if any(before.forks for before in steps[:at]):
            if step.mixes:
                raise ConfigError(f"{name} cannot follow Views")
            if isinstance(step, SampleTransform):
                raise ConfigError(f"{name} cannot follow Views; put it into each view")
