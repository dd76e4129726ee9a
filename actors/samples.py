"""One sample on its way through a worker."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from actors import user_functions
from actors.backends import cpu
from actors.failures import BadRecipe
from actors.images import Picture
from actors.images.geometry import check_size
from actors.label_maps import LabelMap
from actors.operations import Canvas, Crop, Draw, Fork, Operation, UserFunction

Images = dict[str, np.ndarray]
"""`image`, and any further views."""
GetFields = Callable[[], dict[str, Any]]


class _Chain:
    """`operations` are drawn up to `pause`, whose result later draws must see."""

    def __init__(self, canvas: Canvas, drawn: Iterator[Operation]) -> None:
        self.canvas = canvas
        self._drawn = drawn
        self.operations, self.pause = self._draw_on()

    def _run(
        self, image: np.ndarray, pending: Sequence[Operation], fields: GetFields
    ) -> np.ndarray:
        image = cpu.run(pending, image)
        while isinstance(self.pause, UserFunction):
            image = self._call(
                self.pause, image if image.flags.writeable else image.copy(), fields()
            )
            self.canvas.height, self.canvas.width = image.shape[:2]
            pending, self.pause = self._draw_on()
            image = cpu.run(pending, image)
        return image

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

    def _draw_on(self) -> tuple[list[Operation], UserFunction | Fork | None]:
        operations: list[Operation] = []
        for operation in self._drawn:
            if isinstance(operation, UserFunction | Fork):
                return operations, operation
            operation.reshape(self.canvas)
            # A thin strip, resized by its short side, can become enormous.
            check_size(self.canvas.height, self.canvas.width)
            if self.canvas.labels:
                self.canvas.labels.follow(operation)
            operations.append(operation)
        return operations, None


class Sample(_Chain):
    def __init__(
        self, picture: Picture, draw: Draw, key: int, labels: LabelMap | None = None
    ) -> None:
        self.picture = picture
        canvas = Canvas(picture.height, picture.width, labels)
        super().__init__(canvas, draw(key, canvas))

    @property
    def forks_at_once(self) -> bool:
        return isinstance(self.pause, Fork) and not self.operations

    def render(self, fields: GetFields, reduced: bool) -> Images:
        """All on the host."""
        picture = self.picture
        if not self.forks_at_once:
            return self.finish(*cpu.decode(picture, self.operations, reduced), fields)
        crops = (cpu.first_crop(picture, v.operations) for vs in self._views.values() for v in vs)
        rows = max(crop.top + crop.height for crop in crops)
        return self.finish(picture.decode(Crop(0, 0, rows, picture.width)), (), fields)

    def finish(self, image: np.ndarray, pending: Sequence[Operation], fields: GetFields) -> Images:
        """On the host: the `pending` operations, then all that is not drawn yet."""
        image = self._run(image, pending, fields)
        if self.pause is None:
            return {"image": image}
        image.flags.writeable = False  # all views start from it
        return {
            name: _joined(name, [view._run(image, view.operations, fields) for view in views])
            for name, views in self._views.items()
        }

    @cached_property
    def _views(self) -> dict[str, list[_Chain]]:
        assert isinstance(self.pause, Fork)
        if self.canvas.labels:
            raise BadRecipe("one label map cannot follow several views; open with label=False")

        def start(draw: Callable[[Canvas], Iterator[Operation]]) -> _Chain:
            canvas = Canvas(self.canvas.height, self.canvas.width)
            return _Chain(canvas, draw(canvas))

        return {name: [*map(start, draws)] for name, draws in self.pause.views.items()}


def _joined(name: str, views: list[np.ndarray]) -> np.ndarray:
    if len({(view.shape, view.dtype) for view in views}) > 1:
        shapes = ", ".join(f"{view.dtype} {view.shape}" for view in views)
        raise BadRecipe(f"the views of {name!r} must end alike, but are {shapes}")
    if views[0].dtype != np.uint8 or views[0].shape[2] != 3:
        return np.concatenate(views, axis=2)
    return cv2.merge(views)  # several times faster than NumPy on runs of three bytes
