"""What becomes of a batch's labels."""

from dataclasses import replace
from typing import Self

import numpy as np

from actors.blocks.failures import BadRecipe
from actors.kinds import Settings
from actors.kinds.label_map import check_fit
from actors.kinds.schema import Schema
from ingest import arguments
from ingest.errors import ConfigError
from ingest.transforms.base import ANY_SAMPLES, TrainerTransform


class OneHot(TrainerTransform):
    """Turns class ids into float32 rows. A filler row, or a negative id, becomes zeros.

    Args:
        num_classes: The number of classes. The default is the source's.

    >>> print(ingest.Recipe([T.OneHot()])(source[0])["label"])
    [1. 0. 0. 0. 0. 0. 0. 0.]
    """

    takes, is_single = ANY_SAMPLES, True

    def __init__(self, num_classes: int | None = None) -> None:
        self.num_classes = num_classes
        if num_classes is not None:
            self.num_classes = arguments.integer("num_classes", num_classes, least=1)

    def bound(self, schema: Schema, classes: int) -> Self:
        return type(self)(classes) if classes and not self.num_classes else self

    def configure(self, settings: Settings) -> Settings:
        return replace(settings, one_hot=self.rows)

    def rows(self, ids: np.ndarray) -> np.ndarray:
        if self.num_classes is None:
            raise ConfigError(
                "one-hot labels need the number of classes: open the source with classes= "
                "or label=False, or pass num_classes"
            )
        if ids.max() >= self.num_classes:
            raise ConfigError(f"the class id {ids.max()} does not fit {self.num_classes} classes")
        return (ids[:, None] == np.arange(self.num_classes)).astype(np.float32)


class ConvertLabelMap(TrainerTransform):
    """Chooses the type and the values of label maps. Without this step they are int64.

    Args:
        dtype: "uint8", "int16", "int32" or "int64".
        offset: It is added to each value.
        ignore_index: The result's value in borders that transforms add, and in filler rows. Without
            it, borders take the file's 0.

    >>> pairs = ingest.open("data/ADEChallengeData2016", split="train")
    >>> shifted = ingest.Recipe([T.ConvertLabelMap(offset=-1, ignore_index=-1)])
    >>> print(pairs[0]["label"].min(), shifted(pairs[0])["label"].min())
    0 -1
    """

    takes, is_single = ANY_SAMPLES, True

    def __init__(
        self, dtype: str = "int64", *, offset: int = 0, ignore_index: int | None = None
    ) -> None:
        self.dtype = arguments.choice("dtype", dtype, ("uint8", "int16", "int32", "int64"))
        self.offset = arguments.integer("offset", offset)
        self.ignore_index = ignore_index
        if ignore_index is not None:
            self.ignore_index = arguments.integer("ignore_index", ignore_index)
            arguments.number("ignore_index", ignore_index - offset, -(2**24), 2**24)
            try:
                check_fit(ignore_index, ignore_index, dtype)
            except BadRecipe as failure:
                raise ConfigError(str(failure)) from None

    def configure(self, settings: Settings) -> Settings:
        return replace(
            settings,
            label_dtype=self.dtype,
            label_offset=self.offset,
            ignore_index=self.ignore_index,
        )
