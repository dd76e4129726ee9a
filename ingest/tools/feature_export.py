"""Writes a model's features of every image, a file for each batch, and continues after a kill."""

import os
import re
from contextlib import closing
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

import ingest
from ingest.sources.formats import features
from ingest.sources.labels.classes import Labels
from ingest.storage.receipts import digest_of
from ingest.tools.checker.contents import content_digest
from ingest.tools.connection import connect_to_scan
from ingest.tools.outputs import Output, npy_of
from ingest.tools.spot_check import REMEDY, probe

_OWN_FILE = re.compile(r"feature_\d+\.(npy|parquet)|label_\d+\.npy")


def export_features(
    source: ingest.Source,
    location: str,
    output: Output,
    predictor: ingest.Predictor,
    *,
    model: dict[str, Any],
    width: int,
    batch_size: int,
    format: str = "npy",
) -> dict[str, int]:
    """Writes a folder of features that `ingest.open` reads, and returns its counts.

    Args:
        source: The images.
        location: Where the source was opened.
        output: A new folder, or one whose export is to go on.
        predictor: Its outputs are `feature`, and `label` if the source has labels.
        model: Plain data that tells this model from others, with a digest under "weights".
        width: The length of each image's features.
        batch_size: The rows of each file.
        format: "npy" or "parquet".

    Raises:
        ConfigError: The output holds another export, or other files.
        SampleError: An image is bad.
    """
    identity = probe(source, location).identity
    count = len(source)
    labelled = "label" in source.schema
    settings = {**model, "source": identity, "batch_size": batch_size, "format": format}
    output.continued(features.INDEX, features.VERSION, settings)  # refuses before the long work
    names = [features.file_names(n, format, labelled) for n in range(-(-count // batch_size))]
    record = {"version": features.VERSION, **settings, "width": width, "labelled": labelled}
    with output.claimed():
        connect_to_scan(location, source)
        record["content"] = content_digest(source)
        earlier = _earlier(output, settings, record["content"])
        if not earlier:
            _start_afresh(output, record, names)
        there = output.listing().files.keys()
        # An index without the content's digest does not say which images its files were made of.
        is_proven = "content" in (earlier or record)
        todo = [n for n, own in enumerate(names) if not (is_proven and there >= {*own})]
        with closing(predictor.predict(source, batch_size=batch_size, only=todo)) as made:
            bar = tqdm(made, "features", len(todo), leave=False, unit="batch", disable=None)
            for number, batch in zip(todo, bar, strict=True):
                for name, content in zip(names[number], _files(source, batch, format), strict=True):
                    if name not in there:
                        output.write(name, content)
                    elif not is_proven and output.digest(name) != digest_of(content):
                        output.below(name).require_overwrite("differs from what the data gives now")
        index = {**record, "classes": source.classes, **(earlier or {})}
        output.write_json(features.INDEX, {**index, "names": [*map(source.name, range(count))]})
    written = sum(not there >= {*own} for own in names)
    return {"samples": count, "batches": len(names), "written": written, "width": width}


def _earlier(output: Output, settings: dict[str, Any], content: str) -> dict[str, Any] | None:
    """Returns the index of an export that can go on, or None."""
    earlier = output.continued(features.INDEX, features.VERSION, settings)
    if earlier and earlier.get("content") != content:
        if "content" in earlier:
            output.require_overwrite("was made from other images or labels")
        if output.overwrite:
            return None
    return earlier


def _start_afresh(output: Output, record: dict[str, Any], names: list[list[str]]) -> None:
    """Removes an earlier export's files, and any others that this one would replace."""
    earlier = output.record(features.INDEX, features.VERSION) or {}
    is_an_export = earlier.keys() >= {"weights", "width"}
    coming = {*chain(*names)}
    for name in filter(_OWN_FILE.fullmatch, output.listing().files):
        if is_an_export or name in coming:
            output.remove(name)
    output.write_json(features.INDEX, record)


def _files(source: ingest.Source, batch: ingest.Prediction, format: str) -> list[Any]:
    """Returns the content of a batch's files."""
    for error in batch.errors:
        raise ingest.SampleError(error.name, error.reason, REMEDY)
    vectors = batch.outputs["feature"]
    labels = batch.outputs.get("label")
    if format == "npy":
        return [npy_of(values) for values in (vectors, labels) if values is not None]
    from pyarrow import parquet

    columns = {
        "index": batch.ids,
        **Labels(labels).column(np.arange(len(vectors))),
        "feature": pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]),
        "name": [os.fsencode(source.name(i)).decode(errors="replace") for i in batch.ids],
    }
    parquet.write_table(
        pa.table(columns), sink := pa.BufferOutputStream(), write_page_checksum=True
    )
    return [sink.getvalue()]
