"""What every transform is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from actors.operations import Canvas, Operation
from ingest.transforms.chance import Chance


class Transform:
    """The type of a recipe's steps. Write your own with `Map`, not as a subclass."""

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"


class SampleTransform(Transform, ABC):
    """Works on one sample, in the decode worker."""

    @abstractmethod
    def _draw(self, canvas: Canvas, chance: Chance) -> Iterator[Operation]:
        """This sample's operations. `canvas` follows each one as it is yielded."""
