"""The recipe for classifying videos."""

from collections.abc import Sequence

from ingest import arguments, transforms
from ingest.errors import ConfigError
from ingest.recipes.recipe import Layout, Recipe

KINETICS_MEAN = (0.43216, 0.394666, 0.37645)
KINETICS_STD = (0.22803, 0.22145, 0.216989)


def video(
    train: bool = True,
    size: int | Sequence[int] = 224,
    frames: int = 16,
    stride: int = 4,
    *,
    clips: int = 1,
    layout: Layout = "channels_first",
) -> Recipe:
    """The usual recipe for Kinetics: a random clip, a random resized crop and a flip.

    Evaluation takes the middle clip, resizes its short side to 256/224 of `size`, and crops the
    centre. Both normalise as torchvision's video ResNets expect.

    Args:
        train: Whether to augment.
        size: The side of the frames, or their height and width.
        frames: The clip's length.
        stride: The step from one frame to the next.
        clips: How many evenly spread clips evaluation takes of each video.
        layout: "channels_first" gives B,C,T,H,W, and "channels_last" B,T,H,W,C.

    Raises:
        ConfigError: An argument is wrong.

    >>> sample = {"video": np.zeros((90, 48, 64, 3), np.uint8), "index": 0}
    >>> clip = ingest.recipes.video(size=32)(sample)["video"]
    >>> print(clip.shape, clip.dtype)
    (3, 16, 32, 32) float32
    """
    size = arguments.size("size", size)
    steps: list[transforms.Transform]
    if train:
        if clips != 1:
            raise ConfigError("several clips of a video are for evaluation; pass train=False")
        steps = [
            transforms.RandomClip(frames, stride),
            transforms.RandomResizedCrop(size),
            transforms.RandomHorizontalFlip(),
        ]
    else:
        steps = [
            transforms.UniformClips(frames, stride, clips),
            transforms.Resize(round(max(size) * 256 / 224)),
            transforms.CenterCrop(size),
        ]
    steps.append(transforms.Normalize(KINETICS_MEAN, KINETICS_STD))
    return Recipe(steps, train=train, layout=layout)
