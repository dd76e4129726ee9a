"""Classify every image with a model that `ingest train` made."""

import argparse
import logging
import os
import time
from contextlib import closing
from typing import Any

import numpy as np
from tqdm import tqdm

import ingest
from ingest.sources.walking import is_image_name
from jobs.encoded import probe
from jobs.options import add_data_arguments, all_splits, at_least, open_data
from jobs.predicting import workers
from jobs.predicting.classifier import Classifier
from jobs.predicting.progress import Progress
from jobs.predicting.table import TableFile

EXAMPLE = "ingest predict data/new-photos predictions.csv --model runs/pets"
_LISTED = 10
_log = logging.getLogger("ingest")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", help="a .csv or .parquet file, with name, class and score")
    parser.add_argument("--model", required=True, metavar="RUN", help="the --output of train")
    parser.add_argument("--split", help="default: each that the location has")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--workers", type=at_least(1), help="default: one for each GPU or core")
    parser.add_argument("--batch-size", type=at_least(1), help="default: 8, or 128 on a GPU")
    add_data_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    table = TableFile.at(options.output, outside=options.data)
    source = _open(options)
    classifier = Classifier.read(options.model)
    crew = workers.choose(options.data, classifier, options.device, options.workers)
    identity = {"model": classifier.digest(), "source": source.catalog.version()}
    bad: list[ingest.SampleError] = []
    with Progress.kept_in(table.scratch, identity, len(source)) as progress:
        batch_size = options.batch_size or crew.usual_batch_size
        batches = progress.missing_batches(batch_size)
        if kept := len(source) - sum(map(len, batches)):
            _log.info("continuing after %s of %s images", f"{kept:,}", f"{len(source):,}")
        _log.setLevel(logging.WARNING)  # or each worker's loader would announce itself
        started = time.perf_counter()
        bar = tqdm(total=len(source), initial=kept, unit="image", leave=False, disable=None)
        with bar, closing(crew.answers(source, batches, batch_size)) as answers:
            for rows, errors in answers:
                progress.add(rows)
                bad += errors
                bar.update(len(rows) + len(errors))
        seconds = time.perf_counter() - started
        table.write(source, classifier.classes, progress.rows)
    found = progress.rows["class"]
    counts = np.bincount(found[found >= 0], minlength=len(classifier.classes))
    return {
        "output": str(table),
        "samples": len(source),
        "kept": kept,
        "workers": crew.count,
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
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def _open(options: argparse.Namespace) -> ingest.Source:
    """Without labels, so that a missing or bad one costs no prediction."""
    if is_image_name(options.data) and os.path.isfile(options.data):
        return ingest.open([options.data])
    splits = all_splits(options)
    parts = [open_data(options, split, label=False) for split in splits]
    if len(parts) > 1:
        sizes = (f"{split} ({len(part):,})" for split, part in zip(splits, parts, strict=True))
        _log.info("predicting the splits %s; --split chooses one", ", ".join(sizes))
        parts = [part for part in parts if len(part)] or parts[:1]
    source = ingest.mix(parts, weights=[1] * len(parts)) if len(parts) > 1 else parts[0]
    probe(source, options.data)
    return source
