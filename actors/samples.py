"""One sample on its way through a worker."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from actors import user_functions
from actors.backends import cpu
from actors.images import Picture
from actors.images.geometry import check_size
from actors.operations import Canvas, Draw, Operation, UserFunction


class Sample:
    """`operations` are drawn up to the first user function, whose result later draws must see."""

    def __init__(self, picture: Picture, draw: Draw, key: int) -> None:
        self.picture = picture
        self._canvas = Canvas(picture.height, picture.width)
        self._drawn = draw(key, self._canvas)
        self.operations, self.function = self._draw_on()

    def finish(
        self, image: np.ndarray, pending: Sequence[Operation], fields: Callable[[], dict[str, Any]]
    ) -> np.ndarray:
        """On the host: the `pending` operations, then all that is not drawn yet."""
        while True:
            for operation in pending:
                image = cpu.execute(operation, image)
            if self.function is None:
                return image
            image = user_functions.call(self.function, image, fields())
            self._canvas.height, self._canvas.width = image.shape[:2]
            pending, self.function = self._draw_on()

    def _draw_on(self) -> tuple[list[Operation], UserFunction | None]:
        operations: list[Operation] = []
        for operation in self._drawn:
            if isinstance(operation, UserFunction):
                return operations, operation
            operation.reshape(self._canvas)
            # A thin strip, resized by its short side, can become enormous.
            check_size(self._canvas.height, self._canvas.width)
            operations.append(operation)
        return operations, None
