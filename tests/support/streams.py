"""Streams whose digests are recorded, through public names alone.

stored/streams-1.json is of release 8e96500, whose pixels followed OpenCV's rounding.
`python -m tests.support.streams DATA` prints stored/pixels-2.json, which is of the core's own.
"""

import json
import sys
from pathlib import Path

import numpy as np
import xxhash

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


def objects(data):
    return ingest.open(data / "coco", split="train")


def distortions():
    steps = [T.Resize(80, "bicubic"), T.CenterCrop(64), T.RandomPerspective(), T.ElasticTransform()]
    return ingest.Recipe([*steps, T.AugMix(), T.RandomAdjustSharpness(2), T.RandomAutocontrast()])


LATER_STREAMS = {
    "detr": (objects, recipes.detection(size=96), 2),
    "yolo": (objects, recipes.detection(size=96, style="yolo"), 2),
    "lsj": (objects, recipes.detection(size=96, style="lsj"), 2),
    "distortions": (photographs, distortions(), 2),
}


def digest(arrays):
    found = xxhash.xxh3_64()
    for array in map(np.ascontiguousarray, arrays):
        found.update(f"{array.dtype} {array.shape}".encode())
        found.update(array)
    return found.hexdigest()


def record(name, data, pool=None):
    source, recipe, steps = (STREAMS | LATER_STREAMS)[name]
    options = {"batch_size": 4, "seed": 7, "steps_per_epoch": steps, "rank": 1, "world_size": 2}
    with ingest.Loader(source(data), recipe, pool=pool, **options) as loader:
        batches = list(loader)
    return {
        "state": loader.state_dict(),
        **{key: digest(b[key] for b in batches if key in b) for key in ("index", "label", "image")},
        "means": [round(float(batch["image"].mean(dtype=float)), 4) for batch in batches],
    }


if __name__ == "__main__":
    names, pool = STREAMS | LATER_STREAMS, ingest.Pool(workers=0)
    pixels = {name: record(name, Path(sys.argv[1]), pool)["image"] for name in names}
    print(json.dumps(pixels, indent=1))
