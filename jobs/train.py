"""Train a classifier with Ray Train and DDP, and validate it exactly after each epoch."""

import argparse
import logging
from importlib.util import find_spec
from typing import Any

import ingest
from jobs.options import add_loader_arguments, at_least, has_split, open_data, pool_from
from jobs.training.job import Job

EXAMPLE = "ingest train data/cifar10 --size 32 --workers 2 --epochs 8 --output runs/cifar"
_MOST_UNNAMED_CLASSES = 1 << 20
_log = logging.getLogger("ingest")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_loader_arguments(parser, batch_size=32)
    parser.add_argument("--split", help="to train on; default: train, or else the location itself")
    parser.add_argument("--val-split", help="default: val or validation, else test")
    parser.add_argument("--workers", type=at_least(1), default=1, help="trainers; default: 1")
    parser.add_argument("--epochs", type=at_least(1), default=10, help="in all; default: 10")
    parser.add_argument(
        "--model", default="small", help="a torchvision name; default: small, which suits a CPU"
    )
    parser.add_argument("--output", help="folder for checkpoints; a run found there is continued")
    parser.add_argument(
        "--checkpoint-every", type=at_least(1), metavar="STEPS", help="besides after each epoch"
    )


def run(options: argparse.Namespace) -> dict[str, Any]:
    if options.checkpoint_every and not options.output:
        raise ingest.ConfigError("--checkpoint-every needs --output, where checkpoints go")
    if not (find_spec("torch") and find_spec("torchvision")):
        raise ingest.ConfigError("training needs torch: pip install 'ray-ingest[torch]'")
    train, validation = _open_splits(options)
    job = Job(
        train=train,
        validation=validation,
        recipe=options.recipe,
        size=options.size,
        batch_size=options.batch_size,
        seed=options.seed,
        max_errors=options.max_errors,
        pool=pool_from(options),
        model=options.model,
        epochs=options.epochs,
        checkpoint_every=options.checkpoint_every,
        output=options.output,
    )
    from jobs.training.driver import launch

    return launch(job, options.workers)


def describe(result: dict[str, Any]) -> str:
    accuracy = "no validation split"
    if result["accuracy"] is not None:
        accuracy = f"accuracy {result['accuracy']:.1%} on {result['val_samples']:,} images"
    weights = f"; weights in {result['model']}" if result["model"] else ""
    return (
        f"{result['epochs']} epochs of {result['train_samples']:,} images at "
        f"{result['images_per_second']:,.0f} images/s; {accuracy}{weights}"
    )


def _open_splits(options: argparse.Namespace) -> tuple[ingest.Source, ingest.Source | None]:
    split = options.split or ("train" if has_split(options, "train") else None)
    train = open_data(options, split)
    if train.classes is None and (ids := train._class_ids()) is not None:
        if ids.max() >= _MOST_UNNAMED_CLASSES:
            raise ingest.SourceError(
                f"{options.data} has the class id {ids.max()}, which is too large"
            )
        train = open_data(options, split, classes=[str(label) for label in range(ids.max() + 1)])
    if train.classes is None:
        raise ingest.SourceError(
            f"{options.data} has no labels to train on; lay it out as train/<class>/<image>, "
            "or name a column of classes with --label"
        )
    usual = [name for name in ("val", "test") if split and has_split(options, name)]
    for split in [options.val_split] if options.val_split else usual:
        validation = open_data(options, split, classes=train.classes)
        if (ids := validation._class_ids()) is not None and (ids >= 0).any():
            return train, validation
        _log.warning("the %s split has no labels, so it cannot validate", split)
    _log.warning("%s has no labelled val, validation or test split: not validating", options.data)
    return train, None
