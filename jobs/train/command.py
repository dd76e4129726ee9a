"""Fine-tune a pretrained classifier, or train a network from scratch."""

import argparse
import os
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import xxhash

import ingest
from ingest import Stats
from ingest.tools import Output, read_file
from jobs.flags import (
    add_loader_arguments,
    add_overwrite_argument,
    at_least,
    batch_size_from,
    count_or_range,
    pool_from,
    size_from,
)
from jobs.train import report, run_folder
from jobs.train.data import open_splits
from jobs.train.engine import FRAMEWORKS, engine_of
from jobs.train.job import Job

EXAMPLE = "ingest train data/pets --model timm/resnet18.a1_in1k --output runs/pets"
_ELASTIC_STEPS = 200
_HELD_OUT = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_loader_arguments(parser, ("imagenet", "simclr", "ade20k", "nnunet"), batch_size=32)
    parser.add_argument(
        "--framework", choices=FRAMEWORKS, help="default: torch, if it is installed"
    )
    parser.add_argument("--split", help="to train on; default: train, or else the location itself")
    parser.add_argument("--val-split", help="default: val or validation")
    parser.add_argument(
        "--val-share",
        type=_fraction,
        metavar="SHARE",
        help="held out where the data has no such split; default: 0.2 with timm/NAME, else 0",
    )
    parser.add_argument("--classes", type=at_least(1), help="how many, where the data names none")
    parser.add_argument(
        "--ignore-zero",
        action=argparse.BooleanOptionalAction,
        help="whether 0 in a label map means unlabelled; default: only in ADE20K",
    )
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
    parser.add_argument(
        "--output", help="the run's folder, in which a run is continued; default: new, under runs/"
    )
    add_overwrite_argument(parser)
    parser.add_argument(
        "--checkpoint-every", type=at_least(1), metavar="STEPS", help="besides after each epoch"
    )


def run(options: argparse.Namespace) -> dict[str, Any]:
    _check_flags(options)
    framework = _framework("torch" if _is_timm(options) else options.framework)
    with run_folder.chosen(options) as output:
        job = _job(options, framework, output)
        from jobs.train.driver import launch

        pretraining = {}
        if options.recipe == "simclr" and not (options.mode or options.init):
            with output.claimed():  # a refusal must come before the pre-training
                run_folder.prepare(job, output)
            folder = output.below(run_folder.PRETRAINING)
            folder.require_outside(options.data)
            unlabelled = replace(job, classes=[], multi_label=False, validation=None, test=None)
            first = replace(unlabelled, mode="pretrain", output=folder)
            pretraining["pretraining"], weights = launch(first, options)
            job = replace(job, initial_weights=weights)
        result = launch(job, options)[0] | pretraining
    if result["test"] and not result["val_samples"]:  # the last epoch is then the one tested
        result |= {name: result["test"][name] for name in report.SCORES if name in result["test"]}
    return result


def _is_timm(options: argparse.Namespace) -> bool:
    return bool(options.model.startswith("timm/"))


def _check_flags(options: argparse.Namespace) -> None:
    if options.ignore_zero is not None and options.recipe != "ade20k":
        raise ingest.ConfigError("--ignore-zero goes with --recipe ade20k")
    if options.recipe != "simclr" and (options.mode or options.init):
        raise ingest.ConfigError("--mode and --init go with --recipe simclr")
    if options.init and options.mode == "pretrain":
        raise ingest.ConfigError("--init is for fine-tuning; --output continues a pre-training")
    if options.learning_rate == 0:
        raise ingest.ConfigError("--learning-rate must be above 0")
    is_timm = _is_timm(options)
    if is_timm and (options.recipe != "imagenet" or options.framework == "tensorflow"):
        raise ingest.ConfigError("--model timm/NAME goes with torch and --recipe imagenet")
    if options.weights and not is_timm:
        raise ingest.ConfigError("--weights goes with --model timm/NAME")


def _job(options: argparse.Namespace, framework: str, output: Output) -> Job:
    held_out = _HELD_OUT * _is_timm(options) if options.val_share is None else options.val_share
    earlier = run_folder.earlier_run(output)
    if not earlier and options.recipe == "simclr" and not (options.mode or options.init):
        earlier = run_folder.earlier_run(output.below(run_folder.PRETRAINING))
    data = open_splits(options, held_out, earlier)
    is_elastic = options.workers[0] < options.workers[1]
    job = Job(
        train=data.train,
        validation=data.validation,
        test=data.test,
        **data.targets._asdict(),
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
        output=output,
        learning_rate=options.learning_rate,
        keeps_its_samples=data.keeps_its_samples,
        seen=data.seen,
    )
    start = options.weights  # the name of what training starts from, or its file's digest
    if options.init:
        weights = read_file("--init", options.init, engine_of(framework).WEIGHTS)
        job, start = replace(job, initial_weights=weights), xxhash.xxh3_128_hexdigest(weights)
    elif start not in (None, "none"):
        start = xxhash.xxh3_128_hexdigest(read_file("--weights", start))
    job = _pretrained(job, options) if _is_timm(options) else job
    numbers = {"seed": job.seed, "learning_rate": job.peak_learning_rate}
    return replace(job, inputs=numbers | data.digests | {"set_of_initial_weights": start})


def _pretrained(job: Job, options: argparse.Namespace) -> Job:
    from jobs.train.torch import backbones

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
    score = result["val_samples"] and report.headline(result, result["val_samples"])
    score = score or ("no loss" if result["loss"] is None else f"loss {result['loss']:.3f}")
    lines = [str(Stats(result["stats"]))] if result["stats"]["batches"] else []
    lines.append(
        f"{result['epochs']} epochs of {result['train_samples']:,} images at "
        f"{result['images_per_second']:,.0f} images/s; {score}; weights in {result['model']}"
    )
    if result["best_model"] and (key := report.score_name(best := result.get("best", {}))):
        lines.append(
            f"best: {report.SCORES[key]} {best[key]:.1%} after epoch {best['epoch']}; "
            f"weights in {result['best_model']}"
        )
    if test := result["test"]:
        lines.append(f"test: {report.headline(test, test['samples']) or 'no score'}")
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
