"""From the named fields of a record to a sample's image, label and columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks.failures import BadRecipe, BadSample
from ingest.errors import ConfigError
from ingest.sources.labels.classes import renumbering
from ingest.sources.labels.columns import ChosenColumns

_BYTES, _TEXT = pa.large_binary(), pa.large_string()


@dataclass(frozen=True)
class RecordFields:
    chosen: ChosenColumns
    types: Mapping[str, pa.DataType]
    class_count: int | None
    renumbered: tuple[int, ...] | None
    without_image: str
    """Why no sample can be decoded, if `chosen` has no image."""

    @classmethod
    def of(
        cls,
        where: str,
        chosen: ChosenColumns,
        stored: Mapping[str, pa.DataType],
        classes: Sequence[str] | None,
        stored_classes: Sequence[str] | None = None,
        without_image: str = "",
    ) -> "RecordFields":
        """Describes the chosen fields. `stored` has the type of each."""
        types = {"image": _BYTES}
        if chosen.labels:
            types["label"] = _label_type(where, {name: stored[name] for name in chosen.labels})
        types |= {key: stored[name] for key, name in chosen.columns.items()}
        names = stored_classes or classes
        renumbered = None
        if stored_classes and classes:
            renumbered = tuple(renumbering(stored_classes, classes).tolist())
        return cls(chosen, types, len(names) if names else None, renumbered, without_image)

    def values(self, picture: Callable[[str], Any], value: Callable[[str], Any]) -> dict[str, Any]:
        """Returns a sample's values. `picture` gives a field as a file, and `value` as it is."""
        image, labels, columns = self.chosen
        if image is None:
            raise BadRecipe(self.without_image)
        values = {"image": picture(image), **{key: value(name) for key, name in columns.items()}}
        if labels and self.types["label"] == _BYTES:
            values["label"] = picture(labels[0])
        elif labels:
            values["label"] = self._label([value(name) for name in labels])
        return values

    def _label(self, values: list[Any]) -> Any:
        kind = self.types["label"]
        if kind == blocks.ARRAYS:
            return np.concatenate([np.ravel(value) for value in values]).astype(np.float32)
        (label,) = values
        if kind != pa.int64() or label < 0:
            return label
        if self.class_count is not None and label >= self.class_count:
            raise BadSample(f"its class id is {label}, but there are {self.class_count} classes")
        return label if self.renumbered is None else self.renumbered[label]


def _label_type(where: str, stored: Mapping[str, pa.DataType]) -> pa.DataType:
    kinds = list(stored.values())
    numeric = [pa.types.is_primitive(kind) or kind == blocks.ARRAYS for kind in kinds]
    if len(kinds) == 1 and kinds[0] in (_BYTES, _TEXT):
        return kinds[0]
    if not all(numeric):
        raise ConfigError(
            f"{where}: {list(stored)[numeric.index(False)]!r} cannot be the label, which is one "
            "class, one label map, or numbers. Choose with label=, or pass label=False"
        )
    if len(kinds) > 1 or kinds[0] == blocks.ARRAYS:
        return blocks.ARRAYS
    return pa.int64() if pa.types.is_integer(kinds[0]) else pa.float32()
