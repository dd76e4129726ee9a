"""Fine-tune a pretrained classifier, or train a network from scratch."""

import argparse
import logging
import os
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import ingest
from ingest.stats import Stats
from jobs.options import (
    add_loader_arguments,
    at_least,
    batch_size_from,
    count_or_range,
    pool_from,
    size_from,
)
from jobs.outputs import Output, read_file
from jobs.training import report
from jobs.training.data import open_splits
from jobs.training.engine import FRAMEWORKS, engine_of
from jobs.training.job import Job

EXAMPLE = "ingest train data/pets --model timm/resnet18.a1_in1k --output runs/pets"
_PRETRAINING_FOLDER = "pretrain"
_ELASTIC_STEPS = 200
_HELD_OUT = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_loader_arguments(parser, ("imagenet", "simclr", "ade20k", "nnunet"), batch_size=32)
    parser.add_argument(
        "--framework", choices=FRAMEWORKS, help="default: torch, if it is installed"
    )
    parser.add_argument("--split", help="to train on; default: train, or else the location itself")
    parser.add_argument("--val-split", help="default: val or validation, else test")
    parser.add_argument(
        "--val-share",
        type=_fraction,
        metavar="SHARE",
        help="held out where the data has no such split; default: 0.2 with timm/NAME, else 0",
    )
    parser.add_argument("--classes", type=at_least(1), help="how many, where the data names none")
    parser.add_argument(
        "--workers",
        type=count_or_range,
        default=(1, 1),
        metavar="N|MIN:MAX",
        help="trainers; default: 1. A range follows the cluster, at the global batch of MAX",
    )
    parser.add_argument(
        "--trainer-resource",
        action="append",
        default=[],
        metavar="NAME",
        help="a Ray resource, such as GPU, of which each trainer takes 1; may be repeated",
    )
    parser.add_argument("--epochs", type=at_least(1), default=10, help="in all; default: 10")
    parser.add_argument(
        "--model",
        default="small",
        help="timm/NAME, pretrained; or untrained, from torchvision or keras.applications; "
        "default: small, which suits a CPU",
    )
    parser.add_argument(
        "--weights", metavar="FILE", help="of timm/NAME, or 'none'; default: the published ones"
    )
    parser.add_argument(
        "--learning-rate",
        type=_fraction,
        metavar="PEAK",
        help="default: 0.0002 with timm/NAME, else 0.002",
    )
    parser.add_argument(
        "--mode", choices=("pretrain", "finetune"), help="of simclr; default: one after the other"
    )
    parser.add_argument("--init", metavar="FOLDER", help="the pre-training run to fine-tune from")
    parser.add_argument("--output", help="folder for checkpoints; a run found there is continued")
    parser.add_argument(
        "--checkpoint-every", type=at_least(1), metavar="STEPS", help="besides after each epoch"
    )


def run(options: argparse.Namespace) -> dict[str, Any]:
    is_elastic = options.workers[0] < options.workers[1]
    if options.checkpoint_every and not (options.output or is_elastic):
        raise ingest.ConfigError("--checkpoint-every needs --output, where checkpoints go")
    if options.recipe != "simclr" and (options.mode or options.init):
        raise ingest.ConfigError("--mode and --init go with --recipe simclr")
    if options.init and options.mode == "pretrain":
        raise ingest.ConfigError("--init is for fine-tuning; --output continues a pre-training")
    if options.learning_rate == 0:
        raise ingest.ConfigError("--learning-rate must be above 0")
    is_timm = options.model.startswith("timm/")
    if is_timm and (options.recipe != "imagenet" or options.framework == "tensorflow"):
        raise ingest.ConfigError("--model timm/NAME goes with torch and --recipe imagenet")
    if options.weights and not is_timm:
        raise ingest.ConfigError("--weights goes with --model timm/NAME")
    framework = _framework("torch" if is_timm else options.framework)
    held_out = _HELD_OUT * is_timm if options.val_share is None else options.val_share
    train, validation, classes = open_splits(options, held_out)
    job = Job(
        train=train,
        validation=validation,
        classes=classes,
        framework=framework,
        recipe=options.recipe,
        mode=options.mode or ("finetune" if options.recipe == "simclr" else None),
        size=size_from(options),
        batch_size=batch_size_from(options),
        workers=options.workers,
        seed=options.seed,
        max_errors=options.max_errors,
        pool=pool_from(options),
        model=options.model,
        epochs=options.epochs,
        checkpoint_every=options.checkpoint_every or (_ELASTIC_STEPS if is_elastic else None),
        output=Output.at(options.output) if options.output else None,
        learning_rate=options.learning_rate,
    )
    from jobs.training.driver import launch

    if is_timm:
        return launch(_pretrained(job, options), options)[0]
    if options.recipe != "simclr" or options.mode or options.init:
        weights = options.init and read_file("--init", options.init, engine_of(framework).WEIGHTS)
        return launch(replace(job, initial_weights=weights), options)[0]
    folder = job.output and job.output.below(_PRETRAINING_FOLDER)
    first = replace(
        job, mode="pretrain", validation=None, classes=[], output=folder, keeps_weights=True
    )
    pretraining, weights = launch(first, options)
    return {**launch(replace(job, initial_weights=weights), options)[0], "pretraining": pretraining}


def _pretrained(job: Job, options: argparse.Namespace) -> Job:
    from jobs import backbones

    if len(job.classes) < 2:
        raise ingest.SourceError(
            f"{options.data} has only the class {job.classes[0]!r}; a classifier needs two"
        )
    if options.output:
        Output.at(options.output, outside=options.data)
    else:
        logging.getLogger("ingest").warning("without --output, the model will not be kept")
    weights, preprocessing = backbones.with_new_head(
        job.model, options.weights, len(job.classes), options.size, job.seed
    )
    return replace(
        job,
        initial_weights=weights,
        preprocessing=preprocessing,
        size=preprocessing["input_size"][-1],
        batch_size=options.batch_size or min(job.batch_size, len(job.train) // job.workers[1]) or 1,
    )


def describe(result: dict[str, Any]) -> str:
    score = f"loss {result['loss']:.3f}" if result["loss"] is not None else "no finite loss"
    if result.get("dice") is not None:
        score = f"Dice {result['dice']:.3f} on {result['val_samples']:,} cases"
    elif result["accuracy"] is not None:
        name = "mean IoU" if "mean_iou" in result else "accuracy"
        value = result.get("mean_iou", result["accuracy"])
        score = f"{name} {value:.1%} on {result['val_samples']:,} images"
    weights = f"; weights in {result['model']}" if result["model"] else ""
    lines = [str(Stats(result["stats"]))] if result["stats"]["batches"] else []
    lines.append(
        f"{result['epochs']} epochs of {result['train_samples']:,} images at "
        f"{result['images_per_second']:,.0f} images/s; {score}{weights}"
    )
    if result["best_model"] and (key := report.score_name(best := result.get("best", {}))):
        lines.append(
            f"best: {report.SCORES[key]} {best[key]:.1%} after epoch {best['epoch']}; "
            f"weights in {result['best_model']}"
        )
    return "\n".join(lines + [f"report: {result['report']}"] * bool(result["report"]))


def _fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 0 and below 1, not {text}")
    return float(text)


def _framework(asked: str | None) -> str:
    installed = [name for name, modules in FRAMEWORKS.items() if all(map(find_spec, modules))]
    name = asked or next(iter(installed), "torch")
    if name not in installed:
        raise ingest.ConfigError(f"training needs {name}: pip install 'ray-ingest[{name}]'")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    return name
