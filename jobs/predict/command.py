"""Classify every image with a model that `ingest train` made."""

import argparse
import logging
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

import ingest
from ingest import tools
from jobs.flags.data import add_data_arguments, data_options
from jobs.flags.loading import add_predictor_arguments
from jobs.flags.output import add_output_arguments, output_from
from jobs.flags.values import at_least
from jobs.predict.classifier import Classifier
from jobs.predict.progress import SavedAnswers, class_counts, empty_rows
from jobs.predict.table import TableFile

USAGE = "DATA --output FILE --model RUN"
EXAMPLE = "ingest predict data/new-photos --output predictions.csv --model runs/pets"
_LISTED = 10
BATCH_SIZES = {"cpu": 8, "cuda": 128}
"""The batch size on each device. On a CPU, a small batch stays in the core's cache."""
_log = logging.getLogger("ingest")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_output_arguments(parser, "FILE", "a .csv or .parquet file, with name, class and score")
    add(
        "--model",
        required=True,
        metavar="RUN",
        help="the --output of train, for its best weights, or the best.pt or model.pt in it",
    )
    add("--split", help="the only split to classify (default: all images)")
    add("--batch-size", type=at_least(1), help="images at a time (default: 8, or 128 on a GPU)")
    add_predictor_arguments(parser)
    add_data_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    table = TableFile.at(_output(options))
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


def _output(options: argparse.Namespace) -> tools.Output:
    """Lets a CSV file lie directly in the data's folder, as with `ingest predict .`.

    `ingest.open` knows it there by its receipt, and does not take it for labels. It never
    replaces a file of the user's, which may be part of the data.
    """
    output, data = tools.Output.at(options.output), tools.Output.at(options.data)
    path = Path(output.folder)
    is_local = output.storage.is_local and data.storage.is_local
    if is_local and path.suffix.lower() == ".csv" and path.parent == Path(data.folder):
        with suppress(ingest.ConfigError):
            data.require_replaceable(path.name)
            return output
    return output_from(options)


def describe(result: dict[str, Any]) -> str:
    rate = result["images_per_second"]
    lines = [f"{result['samples']:,} rows in {result['output']}, at {rate:,.0f} images/s"]
    if bad := result["bad"]:
        lines.append(f"{len(bad):,} of them have no class, since the image is bad:")
        lines += [f"  {entry['name']}: {entry['reason']}" for entry in bad[:_LISTED]]
        if len(bad) > _LISTED:
            lines.append("  …")
    return "\n".join(lines)
