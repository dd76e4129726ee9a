"""What becomes of a batch's labels."""

from typing import TYPE_CHECKING, Self

import numpy as np

from ingest import arguments
from ingest.errors import ConfigError
from ingest.transforms.base import ANY_SAMPLES, TrainerTransform

if TYPE_CHECKING:
    from ingest.sources import Source


class OneHot(TrainerTransform):
    """Class ids become float32 rows. A filler row, or a negative id, becomes zeros.

    `num_classes` defaults to the source's.
    """

    _takes = ANY_SAMPLES

    def __init__(self, num_classes: int | None = None) -> None:
        self.num_classes = num_classes
        if num_classes is not None:
            self.num_classes = arguments.integer("num_classes", num_classes, least=1)

    def _for(self, source: "Source") -> Self:
        return type(self)(len(source.classes)) if source.classes and not self.num_classes else self

    def _apply(self, ids: np.ndarray) -> np.ndarray:
        if ids.ndim != 1 or ids.dtype.kind != "i":
            return ids  # several labels are a row already
        if self.num_classes is None:
            raise ConfigError(
                "one-hot labels need the number of classes: open the source with classes= "
                "or label=False, or pass num_classes"
            )
        if ids.max() >= self.num_classes:
            raise ConfigError(f"the class id {ids.max()} does not fit {self.num_classes} classes")
        return (ids[:, None] == np.arange(self.num_classes)).astype(np.float32)


class ConvertLabelMap(TrainerTransform):
    """Label maps become `dtype`, with `offset` added. Without this step they are int64.

    `ignore_index` is the result's value in borders that transforms add, and in filler rows.
    Without it, borders take the file's 0.
    """

    _takes = ANY_SAMPLES

    def __init__(
        self, dtype: str = "int64", *, offset: int = 0, ignore_index: int | None = None
    ) -> None:
        self.dtype = arguments.choice("dtype", dtype, ("uint8", "int16", "int32", "int64"))
        self.offset = arguments.integer("offset", offset)
        self.ignore_index = ignore_index
        if ignore_index is not None:
            self.ignore_index = arguments.integer("ignore_index", ignore_index)
            arguments.number("ignore_index", ignore_index - offset, -(2**24), 2**24)
            self._check_range(ignore_index, ignore_index)

    @property
    def _fill(self) -> int:
        """Before the offset."""
        return 0 if self.ignore_index is None else self.ignore_index - self.offset

    def _check(self, maps: np.ndarray) -> None:
        if maps.size and self.dtype != "int64":
            self._check_range(int(maps.min()) + self.offset, int(maps.max()) + self.offset)

    def _check_range(self, least: int, most: int) -> None:
        limits = np.iinfo(self.dtype)
        if least < limits.min or most > limits.max:
            raise ConfigError(f"labels from {least} to {most} do not fit {self.dtype}")
