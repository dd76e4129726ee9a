"""Streams whose digests were recorded from release 8e96500, through its public names alone.

With that release on the path, `python -m tests.support.streams DATA` prints stored/streams-1.json.
"""

import json
import sys
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
import xxhash
from PIL import Image

import ingest
from ingest import recipes
from ingest import transforms as T

STORED = Path(__file__).parents[1] / "stored"


def photographs(data):
    return ingest.open(data / "imagenet", split="val")


def scenes(data):
    return ingest.open(data / "ade20k", split="train")


def volumes(data):
    return ingest.open(STORED / "volumes-1")


def blend(data):
    parts = [ingest.open(data / "imagenet", split=split) for split in ("val", "train")]
    return ingest.balance(ingest.mix(parts, weights=[2, 1]))


def lanes(data):
    return ingest.open(data / "mds/ade20k/train", lanes=2)


def policies():
    steps = [T.RandomResizedCrop(64), T.RandAugment(), T.TrivialAugmentWide(), T.GaussianBlur(5)]
    last = [T.Normalize([0.5], [0.25]), T.RandomErasing(value="random"), T.MixUp(), T.CutMix()]
    return ingest.Recipe([*steps, *last])


def warps():
    steps = [T.Resize(90), T.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 10), T.RandomVerticalFlip()]
    steps += [T.Pad(7, padding_mode="reflect"), T.RandomRotation(30, "bilinear", expand=True)]
    last = T.ConvertLabelMap("int16", ignore_index=-7)
    return ingest.Recipe([*steps, T.RandomCrop(64, 9), last])


# Each one's source, recipe and steps.
STREAMS = {
    "imagenet": (photographs, recipes.imagenet(), 12),
    "imagenet evaluation": (photographs, recipes.imagenet(train=False), 3),
    "simclr": (photographs, recipes.simclr(), 8),
    "simclr options": (
        photographs,
        recipes.simclr(
            mode="finetune", size=64, rotation=20, equalize_histogram=True, use_elastic_deform=True
        ),
        4,
    ),
    "simclr evaluation": (photographs, recipes.simclr(train=False, size=96), 2),
    "ade20k": (scenes, recipes.ade20k(), 4),
    "ade20k evaluation": (scenes, recipes.ade20k(train=False), 1),
    "spade": (scenes, recipes.spade(), 3),
    "spade in lanes": (lanes, recipes.spade(image_shape=64), 4),
    "nnunet": (volumes, recipes.nnunet(patch_size=(8, 12, 6)), 40),
    "nnunet in 2D": (volumes, recipes.nnunet(patch_size=(8, 6), slices=2), 40),
    "policies": (photographs, policies(), 12),
    "warps": (scenes, warps(), 4),
    "mix and balance": (blend, recipes.imagenet(size=32), 6),
}


def digest(arrays):
    found = xxhash.xxh3_64()
    for array in map(np.ascontiguousarray, arrays):
        found.update(f"{array.dtype} {array.shape}".encode())
        found.update(array)
    return found.hexdigest()


def record(name, data, pool=None):
    source, recipe, steps = STREAMS[name]
    options = {"batch_size": 4, "seed": 7, "steps_per_epoch": steps, "rank": 1, "world_size": 2}
    with ingest.Loader(source(data), recipe, pool=pool, **options) as loader:
        batches = list(loader)
    return {
        "state": loader.state_dict(),
        **{key: digest(b[key] for b in batches) for key in ("index", "label", "image")},
        "means": [round(float(batch["image"].mean(dtype=float)), 4) for batch in batches],
    }


def libraries(data):
    """Pixels repeat only where these libraries do, and their rounding follows the processor."""
    image = simplejpeg.decode_jpeg(min(data.glob("imagenet/val/*/*")).read_bytes())
    floats, turn = image.astype(np.float32), cv2.getRotationMatrix2D((90, 70), 17, 1)
    return digest(
        [
            *(cv2.resize(v, (97, 61), interpolation=n) for v in (image, floats) for n in (1, 2)),
            cv2.warpAffine(image, turn, (97, 61)),
            cv2.GaussianBlur(floats, (7, 7), 1.3),
            cv2.transform(image, np.eye(3) * 0.7 + 0.11),
            cv2.addWeighted(floats, 0.3, floats[::-1], 0.7, 0),
            cv2.cvtColor(floats, cv2.COLOR_RGB2HSV),
            np.asarray(Image.fromarray(image).resize((97, 61))),
            np.random.default_rng(0).standard_normal(99, np.float32),
        ]
    )


if __name__ == "__main__":
    data = Path(sys.argv[1])
    recorded = {"libraries": libraries(data), **{name: record(name, data) for name in STREAMS}}
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in recorded.items())
    print("{\n" + ",\n".join(lines) + "\n}")
