"""One sample on its way through a worker."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from actors import user_functions
from actors.backends import cpu
from actors.failures import BadRecipe
from actors.images import Picture
from actors.images.geometry import check_size
from actors.label_maps import LabelMap
from actors.operations import Canvas, Draw, Operation, UserFunction


class Sample:
    """`operations` are drawn up to the first user function, whose result later draws must see."""

    def __init__(
        self, picture: Picture, draw: Draw, key: int, labels: LabelMap | None = None
    ) -> None:
        self.picture = picture
        self.canvas = Canvas(picture.height, picture.width, labels)
        self._drawn = draw(key, self.canvas)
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
            image = self._call(self.function, image, fields())
            self.canvas.height, self.canvas.width = image.shape[:2]
            pending, self.function = self._draw_on()

    def _call(
        self, function: UserFunction, image: np.ndarray, fields: dict[str, Any]
    ) -> np.ndarray:
        if (labels := self.canvas.labels) is None:
            return user_functions.call(function, image, fields)
        fields["label"] = labels.array()
        image = user_functions.call(function, image, fields)
        pixels = np.asarray(fields.pop("label"))
        if pixels.shape != image.shape[:2] or pixels.dtype.kind not in "biu":
            raise BadRecipe(
                f"Map must keep the label map as integers of the image's size {image.shape[:2]}, "
                f"not {pixels.dtype} {pixels.shape}"
            )
        self.canvas.labels = LabelMap(pixels.copy(), labels.fill)
        return image

    def _draw_on(self) -> tuple[list[Operation], UserFunction | None]:
        operations: list[Operation] = []
        for operation in self._drawn:
            if isinstance(operation, UserFunction):
                return operations, operation
            operation.reshape(self.canvas)
            # A thin strip, resized by its short side, can become enormous.
            check_size(self.canvas.height, self.canvas.width)
            if self.canvas.labels:
                self.canvas.labels.follow(operation)
            operations.append(operation)
        return operations, None
