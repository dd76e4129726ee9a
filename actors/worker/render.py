"""Makes one sample on the host: decodes what its first crop keeps, and runs the rest."""

from collections.abc import Sequence

import cv2
import numpy as np

from actors import operations as op
from actors.backends.cpu.runner import run
from actors.blocks.failures import BadRecipe
from actors.codecs import Picture
from actors.codecs.video import Clip
from actors.kinds import RawArray, video
from actors.operations.host import MAIN_VIEW
from actors.process import memory
from actors.worker.sample import Chain, Images, OpenSample

_SHRINKS = 1, 2, 4, 8


def render(sample: OpenSample, reduced: bool = False) -> Images:
    content = sample.content
    if isinstance(content, Clip) or sample.canvas.timeline:
        return _clip(sample)
    if isinstance(content, RawArray) or not sample.forks_at_once:
        return finish(sample, *decode(content, sample.operations, reduced))
    part = decoded_part(sample, content)
    return _views_of(sample, content.decode(part), part)


def _clip(sample: OpenSample) -> Images:
    """Runs the same operations on each frame. Without a choice of frames, it takes them all."""
    timeline = sample.canvas.timeline
    first = next(iter(sample.operations), None)
    assert timeline and isinstance(sample.content, Clip | RawArray)
    numbers = first.numbers if isinstance(first, op.PickFrames) else timeline.frames
    is_picked = isinstance(first, op.PickFrames)
    memory.need(video.peak_bytes(sample.content, len(numbers), sample.canvas.sides))
    samples = sample.for_frames(len(numbers))
    clips = dict[str, np.ndarray]()
    frames = video.frames_of(sample.content, numbers)
    sides = video.sides_of(sample.content)
    # This makes pixels square, and gives all frames the size of the first.
    to_sides = op.ResizeTo(sides[0], sides[1], "bilinear", antialias=True)
    for at, (own, frame) in enumerate(zip(samples, frames, strict=True)):
        fitting = [] if frame.shape[:2] == sides else [to_sides]
        operations = own.operations[1:] if is_picked else own.operations
        for name, image in finish(own, frame, [*fitting, *operations]).items():
            if not at:
                clips[name] = np.empty((len(numbers), *image.shape), image.dtype)
            if (image.shape, image.dtype) != (clips[name].shape[1:], clips[name].dtype):
                raise BadRecipe("a function must give all frames of a clip one shape and type")
            clips[name][at] = image
    return clips | ({video.FRAMES: np.array(numbers, np.int64)} if is_picked else {})


def decoded_part(sample: OpenSample, picture: Picture) -> op.Crop:
    """Returns the part to decode: what the first crop keeps, or that of each view."""
    if not sample.forks_at_once:
        return _first_crop(picture, sample.operations)
    crops = [_first_crop(picture, v.operations) for views in sample.views.values() for v in views]
    top, left = min(crop.top for crop in crops), min(crop.left for crop in crops)
    height = max(crop.top + crop.height for crop in crops) - top
    return op.Crop(top, left, height, max(crop.left + crop.width for crop in crops) - left)


def within(part: op.Crop, operations: Sequence[op.Operation]) -> Sequence[op.Operation]:
    """Returns the same operations, for an image of which only this part was decoded."""
    if not operations or type(crop := operations[0]) is not op.Crop:
        return operations
    if crop is part:
        return operations[1:]
    moved = op.Crop(crop.top - part.top, crop.left - part.left, crop.height, crop.width)
    return [moved, *operations[1:]]


def decode(
    content: Picture | RawArray, operations: Sequence[op.Operation], reduced: bool = False
) -> tuple[np.ndarray, Sequence[op.Operation]]:
    """Returns what a leading crop keeps, and the operations that are left."""
    if isinstance(content, RawArray):
        return content.values, operations[content.applied :]
    crop = _first_crop(content, operations)
    rest = operations[1:] if operations and operations[0] is crop else operations
    if reduced and rest and type(resize := rest[0]) is op.ResizeTo:
        room = min(crop.height // resize.height, crop.width // resize.width)
        return content.decode(crop, max(n for n in _SHRINKS if n <= max(room, 1))), rest
    return content.decode(crop), rest


def finish(sample: OpenSample, image: np.ndarray, pending: Sequence[op.Operation]) -> Images:
    """Runs the `pending` operations, and then all that are not drawn yet."""
    image = _run_on(sample, sample, image, pending)
    if sample.pause is None:
        return {MAIN_VIEW: image}
    return _views_of(sample, image, op.Crop(0, 0, *image.shape[:2]))


def _views_of(sample: OpenSample, image: np.ndarray, part: op.Crop) -> Images:
    def made(view: Chain) -> np.ndarray:
        return _run_on(sample, view, image, within(part, view.operations))

    image.flags.writeable = False  # all views start from it
    return {name: _joined(name, [*map(made, views)]) for name, views in sample.views.items()}


def _run_on(
    sample: OpenSample, chain: Chain, image: np.ndarray, pending: Sequence[op.Operation]
) -> np.ndarray:
    image = run(pending, image)
    while isinstance(chain.pause, op.UserFunction):
        image = sample.call(chain, image)
        image = run(chain.operations, image)
    return sample.ready(chain, image)


def _first_crop(picture: Picture, operations: Sequence[op.Operation]) -> op.Crop:
    first = operations[0] if operations else None
    return first if type(first) is op.Crop else op.Crop(0, 0, picture.height, picture.width)


def _joined(name: str, views: list[np.ndarray]) -> np.ndarray:
    if len({(view.shape, view.dtype) for view in views}) > 1:
        shapes = ", ".join(f"{view.dtype} {view.shape}" for view in views)
        raise BadRecipe(f"the views of {name!r} must end alike, but are {shapes}")
    if views[0].dtype != np.uint8 or views[0].shape[2] != 3:
        return np.concatenate(views, axis=2)
    return cv2.merge(views)  # several times faster than NumPy on runs of three bytes
