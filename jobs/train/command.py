"""Fine-tune a pretrained classifier, or train a network from scratch."""

import argparse
import os
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import xxhash

import ingest
from ingest.tools import Output, read_file
from jobs.flags.loading import (
    WEIGHTS_HELP,
    add_loader_arguments,
    add_trainers_argument,
    batch_size_from,
    pool_from,
    size_from,
)
from jobs.flags.output import add_overwrite_argument
from jobs.flags.values import at_least, count_or_range, fraction
from jobs.train import report, run_folder
from jobs.train.data import add_val_share_argument, fitting_batch, open_splits, val_share
from jobs.train.engine import FRAMEWORKS, engine_of
from jobs.train.job import Job

USAGE = "DATA"
EXAMPLE = "ingest train data/pets --model timm/resnet18.a1_in1k --output runs/pets"
_ELASTIC_STEPS = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        default="small",
        help="timm/NAME is a pretrained classifier; these start untrained: small, which suits a "
        "CPU, and the names in torchvision or keras.applications (default: small)",
    )
    add(
        "--output",
        metavar="FOLDER",
        help="the run's folder; a run that is there is continued (default: a new one under runs/)",
    )
    add_overwrite_argument(parser)
    add("--epochs", type=at_least(1), default=10, help="in all, with earlier runs' (default: 10)")
    add(
        "--learning-rate",
        type=fraction,
        metavar="RATE",
        help="the highest rate, after the warm-up (default: 0.0002 with timm/NAME, else 0.002)",
    )
    add("--weights", metavar="FILE", help=f"for timm/NAME: {WEIGHTS_HELP}")
    add("--split", help="the split to train on (default: train, or else DATA itself)")
    add("--val-split", help="the split to validate on (default: val or validation)")
    add_val_share_argument(parser)
    add(
        "--classes",
        type=at_least(1),
        metavar="N",
        help="how many there are, if the data names none (default: the largest id plus 1)",
    )
    add("--framework", choices=FRAMEWORKS, help="to train in (default: torch, if it is installed)")
    add_trainers_argument(
        parser,
        type=count_or_range,
        default=(1, 1),
        metavar="N|MIN:MAX",
        help="the processes that train, each on a GPU if there are any; a range follows the "
        "cluster's size, and keeps the step of MAX (default: 1)",
    )
    add(
        "--trainer-resource",
        action="append",
        default=[],
        metavar="NAME",
        help="a Ray resource, such as GPU, of which each trainer takes 1; may be repeated "
        "(default: none)",
    )
    add(
        "--checkpoint-every",
        type=at_least(1),
        metavar="STEPS",
        help="further checkpoints, besides one after each epoch "
        f"(default: none, or {_ELASTIC_STEPS} with a range of trainers)",
    )
    add = parser.add_argument_group(
        "other tasks",
        "--recipe imagenet trains a classifier; simclr an encoder without labels, and then a "
        "classifier from it; ade20k a network for any label maps; nnunet one for volumes.",
    ).add_argument
    add("--mode", choices=("pretrain", "finetune"), help="the phase of simclr (default: both)")
    add("--init", metavar="FOLDER", help="the pre-training run to fine-tune from (default: none)")
    add(
        "--ignore-zero",
        action=argparse.BooleanOptionalAction,
        help="whether 0 in a label map means unlabelled (default: only in ADE20K)",
    )
    add_loader_arguments(parser, ("imagenet", "simclr", "ade20k", "nnunet"), batch_size=32)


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
    held_out = val_share(options, is_pretrained=_is_timm(options))
    earlier = run_folder.earlier_run(output)
    if not earlier and options.recipe == "simclr" and not (options.mode or options.init):
        earlier = run_folder.earlier_run(output.below(run_folder.PRETRAINING))
    data = open_splits(options, held_out, earlier)
    is_elastic = options.trainers[0] < options.trainers[1]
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
        trainers=options.trainers,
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
        job = replace(job, initial_weights=weights)
        start = xxhash.xxh3_128_hexdigest(weights)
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
        batch_size=options.batch_size or fitting_batch(job.batch_size, job.train, job.trainers[1]),
    )


def describe(result: dict[str, Any]) -> str:
    score = result["val_samples"] and report.headline(result, result["val_samples"])
    score = score or ("no loss" if result["loss"] is None else f"loss {result['loss']:.3f}")
    lines, stats = [], result["stats"]
    if stats["bottleneck"] or stats["compiled_core"] is False:
        lines.append(
            f"Training waited for data {stats['wait_share']:.0%} of the time. " + stats["diagnosis"]
        )
    lines.append(f"last: {score} after epoch {result['epochs']}; weights in {result['model']}")
    if result["best_model"] and (key := report.score_name(best := result.get("best", {}))):
        lines.append(
            f"best: {report.SCORES[key]} {best[key]:.1%} after epoch {best['epoch']}; "
            f"weights in {result['best_model']}"
        )
    if test := result["test"]:
        lines.append(f"test: {report.headline(test, test['samples']) or 'no score'}")
    if result["report"]:
        lines.append(f"report: {result['report']}")
    return "\n".join(lines)


def _framework(asked: str | None) -> str:
    installed = [name for name, modules in FRAMEWORKS.items() if all(map(find_spec, modules))]
    name = asked or next(iter(installed), "torch")
    if name not in installed:
        raise ingest.ConfigError(f"training needs {name}: pip install 'ray-ingest[{name}]'")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    return name
