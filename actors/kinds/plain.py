"""Values that pass through a recipe as they are."""

from typing import Any

from actors.kinds.base import ArrayLibrary, FieldRows, Kind, Settings


class Numbers(Kind):
    name = "numbers"


class Text(Kind):
    """Text, bytes and other values that a batch holds as a list."""

    name = "text"

    def collate(self, rows: FieldRows) -> Any:
        return rows.stack()

    def pad(self, values: Any, missing: int) -> Any:
        return values + [""] * missing


class CaseName(Text):
    """A volume's name. It is left out in training, so that a training batch is all tensors."""

    name = "case name"

    def finish(self, values: Any, real: int, settings: Settings, library: ArrayLibrary) -> Any:
        return None if settings.train else values
