"""Classify every image with a model that `ingest train` made."""

import argparse
import logging
import time
from contextlib import closing
from typing import Any

from tqdm import tqdm

import ingest
from ingest import tools
from jobs.flags import (
    add_data_arguments,
    add_overwrite_argument,
    at_least,
    data_options,
    output_from,
)
from jobs.predict.classifier import Classifier
from jobs.predict.progress import SavedAnswers, class_counts, empty_rows
from jobs.predict.table import TableFile

EXAMPLE = "ingest predict data/new-photos predictions.csv --model runs/pets"
_LISTED = 10
BATCH_SIZES = {"cpu": 8, "cuda": 128}
"""On a CPU, a small batch's activations stay in the core's cache."""
_log = logging.getLogger("ingest")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", help="a .csv or .parquet file, with name, class and score")
    parser.add_argument("--model", required=True, metavar="RUN", help="the --output of train")
    parser.add_argument("--split", help="default: each that the location has")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--workers", type=at_least(1), help="default: one for each GPU or core")
    parser.add_argument("--batch-size", type=at_least(1), help="default: 8, or 128 on a GPU")
    add_overwrite_argument(parser)
    add_data_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    table = TableFile.at(output_from(options))
    source = tools.open_every_image(options.data, split=options.split, **data_options(options))
    table.require_replaceable(source)
    classifier = Classifier.read(options.model)
    if ingest.Predictor.needs_ray(options.device):
        tools.connect(options.data)
    predictor = classifier.predictor(options.device, options.workers)
    identity = {"model": classifier.digest(), "source": source.version}
    bad: list[ingest.SampleError] = []
    unanswered = empty_rows(len(source), classifier.tags)
    with SavedAnswers.kept_in(table.scratch, identity, unanswered) as progress:
        size = options.batch_size or BATCH_SIZES[predictor.device]
        batches = progress.missing_batches(size)
        if kept := len(source) - sum(min(size, len(source) - n * size) for n in batches):
            _log.info("continuing after %s of %s images", f"{kept:,}", f"{len(source):,}")
        started = time.perf_counter()
        bar = tqdm(total=len(source), initial=kept, unit="image", leave=False, disable=None)
        with bar, closing(predictor.predict(source, batch_size=size, only=batches)) as predictions:
            for ids, outputs, errors in predictions:
                if len(ids):
                    outputs["rows"]["id"] = ids
                    progress.add(outputs["rows"])
                bad += errors
                bar.update(len(ids) + len(errors))
        seconds = time.perf_counter() - started
        table.write(source, classifier.classes, progress.rows)
    counts = class_counts(progress.rows, len(classifier.classes))
    return {
        "output": str(table),
        "samples": len(source),
        "kept": kept,
        "workers": predictor.workers,
        "images_per_second": (len(source) - kept) / seconds,
        "classes": dict(zip(classifier.classes, counts.tolist(), strict=True)),
        "bad": [{"name": e.name, "reason": e.reason} for e in sorted(bad, key=lambda e: e.name)],
    }


def describe(result: dict[str, Any]) -> str:
    rate = result["images_per_second"]
    lines = [f"{result['samples']:,} rows in {result['output']}, at {rate:,.0f} images/s"]
    if bad := result["bad"]:
        lines.append(f"{len(bad):,} of them have no class, since the image is bad:")
        lines += [f"  {entry['name']}: {entry['reason']}" for entry in bad[:_LISTED]]
        lines += ["  …"] * (len(bad) > _LISTED)
    return "\n".join(lines)
