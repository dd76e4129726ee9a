"""Image transforms on clips: one draw for all frames."""

import numpy as np
import pytest

pytest.importorskip("av")

from torchvision.transforms import v2

import ingest
from ingest import transforms as T
from tests.support.videos import decoded, write_video

NORMALIZE = T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])
ARGUMENTS = {
    **dict.fromkeys(["CenterCrop", "RandomCrop", "RandomResizedCrop", "Resize"], (24,)),
    **dict.fromkeys(["FiveCrop", "TenCrop", "Letterbox", "LargeScaleJitter"], (24,)),
    **dict.fromkeys(["Pad", "GaussianBlur", "RandomPosterize", "RandomAdjustSharpness"], (3,)),
    **dict.fromkeys(["RandomAffine", "RandomRotation", "RandomSolarize", "JPEG"], (40,)),
    **dict.fromkeys(["Compose", "RandomApply", "RandomChoice"], ([T.RandomCrop(9)],)),
    "RandomOrder": ([T.RandomCrop(9), T.RandomRotation(9)],),
    "ColorJitter": (0.4, 0.4, 0.4, 0.1),
    "RandomResize": (20, 40),
    "RandomShortestSize": ([20, 40],),
    "ScaleJitter": ((40, 40),),
    "Views": ([[T.RandomCrop(9)], [T.RandomCrop(9)]],),
    "Map": (lambda sample, rng: {"image": sample["image"] // np.uint8(rng.integers(1, 9))},),
    "Normalize": (NORMALIZE.mean, NORMALIZE.std),
}
NOT_FOR_FRAMES = {"Transform", "RandomClip", "UniformClips", "Mosaic", "PadToLargest", "FitBucket"}
NOT_FOR_FRAMES |= {"MixUp", "CutMix", "OneHot", "ConvertLabelMap"}
NOT_FOR_FRAMES |= {"RandomIoUCrop", "SanitizeBoundingBoxes"}
CHAINS = {n: [getattr(T, n)(*ARGUMENTS.get(n, ()))] for n in T.__all__ if n not in NOT_FOR_FRAMES}
CHAINS["erasing late"] = [NORMALIZE, T.RandomErasing(1, value="random")]
CHAINS["torchvision"] = [v2.RandomApply([v2.Lambda(lambda x: x)]), v2.RandomRotation(40)]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for number in range(2):
        write_video(folder / f"class{number}/a.mp4", count=12, seed=5 * number)
    return ingest.open(folder)


@pytest.mark.parametrize("name", CHAINS)
def test_each_frame_gets_what_an_image_with_that_key_gets(videos, name):
    frames = decoded(videos.name(1))
    for seed in range(2):
        row = ingest.Recipe([T.UniformClips(3, 4), *CHAINS[name]])(videos[1], seed=seed)
        for at, number in enumerate(row["frames"]):
            image = ingest.Recipe(CHAINS[name])({"image": frames[number], "index": 1}, seed=seed)
            assert np.array_equal(row["video"][:, at], image["image"])


def test_a_function_changes_other_fields_once(videos):
    step = T.Map(lambda sample, rng: {**sample, "label": sample["label"] + 1})
    assert ingest.Recipe([T.RandomClip(4), step])(videos[1])["label"] == 2


@pytest.mark.parametrize("step", [T.MixUp(), T.CutMix(alpha=50)])
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_mixing_treats_all_frames_alike(videos, step, layout):
    def batch(source, *steps):
        recipe = ingest.Recipe([*steps, NORMALIZE, step], layout=layout, train=False)
        with ingest.Loader(source, recipe, batch_size=2) as loader:
            return next(iter(loader))

    clips = batch(videos, T.UniformClips(3, 4))
    for at, number in enumerate(clips["frames"][0]):
        frames = [{"image": decoded(videos.name(i))[number], "label": i} for i in range(2)]
        images = batch(ingest.open(frames, classes=videos.classes))
        found = clips["video"].take(at, 2 if layout == "channels_first" else 1)
        assert np.array_equal(found, images["image"])
        assert np.array_equal(clips["label"], images["label"])


def test_every_back_end_gives_the_same_clips(videos, on):
    recipe, pool = ingest.recipes.video(size=16, frames=3), ingest.Pool(on[0], workers=0)
    with ingest.Loader(videos, recipe, batch_size=2, shuffle=False, pool=pool) as loader:
        (batch,) = loader
    assert np.array_equal(batch["video"][1], recipe(videos[1])["video"])
