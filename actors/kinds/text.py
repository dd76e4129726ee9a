"""Text, bytes and other values that a batch holds as a list."""

from collections.abc import Callable
from typing import Any

from actors.kinds.base import Kind, Library, Settings


class Text(Kind):
    name = "text"

    def collate(self, take: Callable[[bool], Any]) -> Any:
        return take(False)

    def pad(self, values: Any, missing: int) -> Any:
        return values + [""] * missing


class CaseName(Text):
    """Left out in training, so that a training batch is all tensors."""

    name = "case name"

    def finish(self, values: Any, real: int, settings: Settings, library: Library) -> Any:
        return None if settings.train else values
