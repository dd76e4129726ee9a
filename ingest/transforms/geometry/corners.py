"""Fixed crops for evaluation, as views of one image."""

from collections.abc import Iterator, Sequence

from actors import operations as op
from actors.blocks.failures import BadRecipe
from actors.operations import Canvas, Operation
from ingest import arguments
from ingest.transforms.base import GeometryTransform, Size, Transform
from ingest.transforms.containers import Views
from ingest.transforms.geometry.basic import CenterCrop, RandomHorizontalFlip, RandomVerticalFlip
from ingest.transforms.rng import Rng


class _Corner(GeometryTransform):
    def __init__(self, size: tuple[int, int], is_low: bool, is_right: bool) -> None:
        self.size, self.is_low, self.is_right = size, is_low, is_right

    @property
    def fixed_size(self) -> Size:
        return self.size

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        height, width = self.size
        down, across = canvas.height - height, canvas.width - width
        if min(down, across) < 0:
            raise BadRecipe(
                f"a corner of {width}×{height} does not fit {canvas.width}×{canvas.height}"
            )
        yield op.Crop(down if self.is_low else 0, across if self.is_right else 0, height, width)


def _five(size: int | Sequence[int]) -> list[Transform]:
    sides = arguments.size("size", size)
    corners = [_Corner(sides, low, right) for low in (False, True) for right in (False, True)]
    return [*corners, CenterCrop(sides)]


class FiveCrop(Views):
    """Crops the four corners, row by row, and the centre, and joins them along the channels.

    Args:
        size: The side of a square, or (height, width).

    >>> batch = next(iter(ingest.Loader(source, ingest.Recipe([T.FiveCrop(64)]), batch_size=2)))
    >>> torch.from_numpy(batch["image"]).unflatten(1, (5, 3)).shape
    torch.Size([2, 5, 3, 64, 64])
    """

    def __init__(self, size: int | Sequence[int]) -> None:
        super().__init__([[crop] for crop in _five(size)])


class TenCrop(Views):
    """Takes the five crops of `FiveCrop` from the image, and then from its mirror image.

    Args:
        size: The side of a square, or (height, width).
        vertical_flip: Whether the mirror swaps top and bottom, instead of left and right.

    >>> ingest.Recipe([T.TenCrop(64)])(source[0])["image"].shape
    (30, 64, 64)
    """

    def __init__(self, size: int | Sequence[int], vertical_flip: bool = False) -> None:
        flip = (RandomVerticalFlip if vertical_flip else RandomHorizontalFlip)(1)
        super().__init__([[*first, crop] for first in ([], [flip]) for crop in _five(size)])
