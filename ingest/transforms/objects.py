"""Transforms that look at a sample's boxes."""

from collections.abc import Iterator, Sequence
from typing import Self, cast

import numpy as np

from actors import operations as op
from actors.blocks.failures import BadRecipe
from actors.kinds import OriginalSize, ToOriginal
from actors.kinds.boxes import Corners
from actors.kinds.objects import BOXES
from actors.kinds.schema import Schema
from actors.operations import Canvas, Operation
from ingest import arguments
from ingest.errors import ConfigError
from ingest.transforms.base import SampleTransform, TrainerTransform
from ingest.transforms.rng import Rng

_MOST_ROUNDS = 50


class NeedsBoxes(SampleTransform):
    def bound(self, schema: Schema, classes: int) -> Self:
        if not schema.has_objects:
            raise ConfigError(
                f"{type(self).__name__} works on boxes, but the source has none; open COCO, YOLO "
                "or Pascal VOC data at its root, or a table with the column 'objects'"
            )
        return self


def _boxes(canvas: Canvas) -> Corners:
    return cast(Corners, canvas.followers[BOXES])


class RandomIoUCrop(NeedsBoxes):
    """Crops a part that overlaps some box, as SSD does.

    Objects whose centres lie outside it leave. An image without objects is not cropped.

    Args:
        min_scale: The least share of each of the image's sides.
        max_scale: The most such share.
        min_aspect_ratio: The least ratio of the crop's width to its height.
        max_aspect_ratio: The most such ratio.
        sampler_options: The overlaps to choose the least one from. With 1, nothing is cropped.
        trials: How many crops are tried for each choice.

    >>> steps = [RandomIoUCrop(min_scale=0.3), SanitizeBoundingBoxes()]
    """

    is_random = moves_pixels = True

    def __init__(
        self,
        min_scale: float = 0.3,
        max_scale: float = 1.0,
        min_aspect_ratio: float = 0.5,
        max_aspect_ratio: float = 2.0,
        sampler_options: Sequence[float] | None = None,
        trials: int = 40,
    ) -> None:
        self.scale = arguments.interval("min_scale, max_scale", (min_scale, max_scale), 0, 1)
        ratios = min_aspect_ratio, max_aspect_ratio
        self.ratio = arguments.interval("min_aspect_ratio, max_aspect_ratio", ratios, 0)
        options = sampler_options or (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
        self.options = [arguments.number("sampler_options", option, 0) for option in options]
        self.trials = arguments.integer("trials", trials, least=1)

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        boxes = _boxes(canvas)
        generator, corners = rng.generator(), boxes.values
        centres = (corners[:, :2] + corners[:, 2:]) / 2
        for _ in range(_MOST_ROUNDS if boxes.keep_mask.kept.any() else 0):
            if (least := self.options[generator.integers(len(self.options))]) >= 1:
                return
            # All trials of a round at once, as [trial, box, axis].
            size = np.array(canvas.sides[::-1])
            sides = (size * generator.uniform(*self.scale, (self.trials, 1, 2))).astype(int).clip(1)
            starts = ((size - sides) * generator.random(sides.shape)).astype(int)
            inside = ((starts < centres) & (centres < starts + sides)).all(2) & boxes.keep_mask.kept
            shared = np.minimum(corners[:, 2:], starts + sides) - np.maximum(corners[:, :2], starts)
            overlap = shared.clip(0).prod(2)
            union = (corners[:, 2:] - corners[:, :2]).prod(1) + sides.prod(2) - overlap
            ratios = sides[:, 0, 0] / sides[:, 0, 1]
            fits = (inside & (overlap >= least * union)).any(1)
            if (fits := fits & (self.ratio[0] <= ratios) & (ratios <= self.ratio[1])).any():
                trial = fits.argmax()
                boxes.keep_mask.kept &= inside[trial]
                yield op.Crop(*starts[trial, 0, ::-1].tolist(), *sides[trial, 0, ::-1].tolist())
                return


class SanitizeBoundingBoxes(NeedsBoxes):
    """Leaves out the objects whose boxes are too small.

    Args:
        min_size: The least side, in pixels.
        min_area: The least area, in pixels.

    >>> step = SanitizeBoundingBoxes(min_size=2)
    """

    def __init__(self, min_size: float = 1.0, min_area: float = 1.0) -> None:
        self.min_size = arguments.number("min_size", min_size, 0)
        self.min_area = arguments.number("min_area", min_area, 0)

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        boxes = _boxes(canvas)
        widths, heights = (boxes.values[:, 2:] - boxes.values[:, :2]).T
        is_large = np.minimum(widths, heights) >= self.min_size
        boxes.keep_mask.kept &= is_large & (widths * heights >= self.min_area)
        return iter(())


class TrackOriginal(TrainerTransform):
    """Adds `original_size` and `to_original`, which take a prediction back to the file's image.

    The first is height and width. The second is a 2×3 matrix, from (x, y, 1) in the result.

    >>> steps = [Letterbox(640), TrackOriginal()]
    """

    is_single = True

    def extended(self, schema: Schema) -> Schema:
        return Schema({**schema, "original_size": OriginalSize(), "to_original": ToOriginal()})


class BoxLimit(NeedsBoxes):
    """Enforces `Loader(max_boxes=)`.

    It runs last in the worker, where the error can name the sample.
    """

    def __init__(self, most: int) -> None:
        self.most = most

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        if (count := _boxes(canvas).keep_mask.kept.sum()) > self.most:
            raise BadRecipe(f"it has {count} objects, more than max_boxes={self.most}; raise that")
        return iter(())
