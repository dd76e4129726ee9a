"""One sample on its way through a worker: opened, with its operations drawn."""

from collections.abc import Callable, Collection, Iterator
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np

from actors.blocks.failures import BadRecipe
from actors.kinds import Content, Media
from actors.operations import Canvas, Fork, Operation, UserFunction, levels
from actors.process import heartbeat
from actors.user_code import calls

Images = dict[str, np.ndarray]
"""A sample's images by name: `image`, and any further views."""


class Chain:
    """The operations drawn so far. Drawing stops at `pause`, whose result later draws must see."""

    def __init__(self, canvas: Canvas, drawn: Iterator[Operation]) -> None:
        self.canvas, self._drawn = canvas, drawn
        self.draw_on()

    def draw_on(self) -> None:
        self.operations: list[Operation] = []
        self.pause: UserFunction | Fork | None = None
        for operation in self._drawn:
            if isinstance(operation, (UserFunction, Fork)):
                self.pause = operation
                return
            self.canvas.apply(operation)
            self.operations.append(operation)


class OpenSample(Chain):
    def __init__(
        self,
        kind: Media,
        content: Content,
        canvas: Canvas,
        drawn: Iterator[Operation],
        fields: Callable[[], dict[str, Any]] = dict,
        hidden: Collection[str] = (),
        reopen: Callable[[Callable[[], dict[str, Any]]], "OpenSample"] | None = None,
    ) -> None:
        """Draws the sample's operations.

        `fields` gives the plain values that a user's function sees. The followers in `hidden` are
        kept from that function. `reopen` opens the sample again, with other `fields`.
        """
        self.kind, self.content, self._fields, self._hidden = kind, content, fields, hidden
        self._reopen = reopen
        super().__init__(canvas, drawn)

    def for_frames(self, count: int) -> list["OpenSample"]:
        """Returns a sample with the same draws for each frame of a clip.

        What a user's function changes besides the pixels is kept only of the first.
        """
        if self.pause is None:
            return [self] * count
        assert self._reopen
        return [self, *(self._reopen(deepcopy(self._fields()).copy) for _ in range(count - 1))]

    @property
    def forks_at_once(self) -> bool:
        return isinstance(self.pause, Fork) and not self.operations

    @cached_property
    def views(self) -> dict[str, list[Chain]]:
        assert isinstance(self.pause, Fork)
        if self.canvas.followers:
            raise BadRecipe(
                "one label map or set of boxes cannot follow several views; open with label=False"
            )

        def start(draw: Callable[[Canvas], Iterator[Operation]]) -> Chain:
            canvas = Canvas(*self.canvas.sides)
            canvas.white = self.canvas.white
            return Chain(canvas, draw(canvas))

        return {name: [*map(start, draws)] for name, draws in self.pause.views.items()}

    def call(self, chain: Chain, image: np.ndarray) -> np.ndarray:
        """Runs the user's function at which this sample or its view paused, and draws on."""
        assert isinstance(chain.pause, UserFunction)
        fields, canvas = self._fields(), chain.canvas
        shown = (name for name in canvas.followers if name not in self._hidden)
        fields |= {name: np.array(canvas.followers[name].array()) for name in shown}
        own = image if image.flags.writeable else image.copy()
        scale = chain.pause.range if self.canvas.is_normalised else None
        before = canvas.white or levels.white_of(own.dtype), levels.peak(own) if scale else 0
        image = heartbeat.current().within(
            heartbeat.MAP, calls.call, chain.pause, self.kind, own, fields
        )
        canvas.white = scale.white(image, *before) if scale else None
        canvas.sides = image.shape[:-1]
        for name, follower in canvas.followers.items():
            follower.assign(fields.pop(name, None), canvas.sides)
        chain.draw_on()
        return image

    def ready(self, chain: Chain, image: np.ndarray) -> np.ndarray:
        if not self.canvas.is_normalised or chain.pause or image.dtype == np.uint8:
            return image
        return levels.with_white_at_255(image, chain.canvas.white or levels.white_of(image.dtype))
