"""The other recipes, and TensorFlow as the trainer, each beside its usual pipeline."""

import argparse
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ingest
from benchmarks.compare import in_turns
from benchmarks.datasets import linked
from benchmarks.peers import MEAN, STD, Epoch, segmentation

CASES = ("ade20k", "spade", "randaugment", "imagenet", "simclr")


def pair_of(batch: dict) -> tuple:
    return batch["image"], batch["label"]


def segmenting(name: str, data: Path, stack: ExitStack) -> dict[str, Epoch]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ingest-bench-")))
    for kind, stored in (("images", "images"), ("masks", "annotations")):
        (folder / kind).mkdir()
        for path in data.glob(f"ade20k/*/{stored}/*/*"):
            for number in range(12 if name == "ade20k" else 32):
                (folder / kind / f"{number}_{path.name}").symlink_to(path)
    theirs = segmentation.build(name, str(folder), 16, len(os.sched_getaffinity(0)))
    next(iter(theirs()))
    loader = ingest.Loader(ingest.open(folder), getattr(ingest.recipes, name)(), batch_size=16)
    view = stack.enter_context(loader).torch("cpu", map=pair_of)
    return {f"ingest {name}": lambda: view, "Pillow under a DataLoader": theirs}


def augmenting(name: str, data: Path, stack: ExitStack) -> dict[str, Epoch]:
    import torch
    from torchvision.transforms import v2

    from benchmarks.peers import dataloader

    def first_steps(T: Any) -> list[Any]:
        return [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.RandAugment()]

    folder, T = stack.enter_context(linked(str(data / "imagenet"), 12)), ingest.transforms
    source = ingest.open(folder)
    last_steps = [
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
        v2.RandomErasing(),
    ]
    mix = v2.MixUp(num_classes=len(source.classes))
    theirs = dataloader.loader_of(
        folder,
        v2.Compose([*first_steps(v2), *last_steps]),
        64,
        len(os.sched_getaffinity(0)),
        collate_fn=lambda samples: mix(*torch.utils.data.default_collate(samples)),
    )
    next(iter(theirs))
    recipe = ingest.Recipe([*first_steps(T), T.Normalize(MEAN, STD), T.RandomErasing(), T.MixUp()])
    view = stack.enter_context(ingest.Loader(source, recipe, batch_size=64)).torch(
        "cpu", map=pair_of
    )
    return {f"ingest {name}": lambda: view, "torchvision v2 under a DataLoader": lambda: theirs}


def into_tensorflow(name: str, data: Path, stack: ExitStack) -> dict[str, Epoch]:
    from benchmarks.peers import simclr, tfdata

    folder = stack.enter_context(linked(str(data / "imagenet"), 20 if name == "imagenet" else 8))
    recipe = getattr(ingest.recipes, name)(layout="channels_last")
    loader = stack.enter_context(ingest.Loader(ingest.open(folder), recipe, batch_size=64))
    dataset = loader.tensorflow(map=pair_of)
    theirs = (tfdata if name == "imagenet" else simclr).build(folder, 224, 64, 0)
    return {f"ingest {name}": lambda: dataset, "tf.data": theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder of test data")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    for name in options.only:
        with ExitStack() as stack:
            builders = {"ade20k": segmenting, "spade": segmenting, "randaugment": augmenting}
            build = builders.get(name, into_tensorflow)
            print(in_turns(build(name, Path(options.data).resolve(), stack), options.rounds))


if __name__ == "__main__":
    main()
