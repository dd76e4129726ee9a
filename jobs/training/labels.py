"""Reads what the labels ask a network to learn: one class, several tags, or a class per pixel."""

import argparse
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import ingest
from actors import blocks
from actors.failures import BadSample
from actors.media.label_maps import decode_label_map
from actors.schema import LABEL
from ingest.sources.scanning import stored_labels, survey
from ingest.sources.splits import split_meant

UNLABELLED = 255
"""The value of unlabelled pixels in label maps that have fewer classes."""
_MOST_UNNAMED_CLASSES = 1 << 20
_GREY_STEP = 16
_ADE20K_CLASSES, _ADE20K_FIRST_NAMES = 150, ["wall", "building", "sky"]
_ADE20K_NAME = re.compile(r"ade[-_]?20k|ADEChallengeData|^ADE_(train|val)_\d", re.IGNORECASE)
_log = logging.getLogger("ingest")


class Targets(NamedTuple):
    """What the network's outputs stand for."""

    classes: list[str]
    multi_label: bool = False
    ignores_zero: bool = False
    """Whether 0 in a label map means unlabelled, so that class n has the value n + 1."""


def values_of(source: ingest.Source) -> np.ndarray | None:
    """Each sample's class id, or its row of tags. None if the labels are neither."""
    if LABEL not in source.catalog.schema or source.catalog.schema.has_label_maps:
        return None
    if (ids := source.labels) is not None:
        return ids
    if (rows := source.catalog.listed_labels()) is None:
        found = stored_labels(source.catalog, "reading labels")
        is_read = np.asarray(found[blocks.FAILURE].is_null())
        # The loader will name a bad sample. Until then it has the label of a good one.
        stand_ins = np.where(is_read, np.arange(len(source)), is_read.argmax())
        rows = np.asarray(blocks.values_of(blocks.whole(found[LABEL].take(stand_ins))))
    return rows if rows.ndim == 2 else None


def occurrences(source: ingest.Source) -> tuple[np.ndarray, ...]:
    """Sample ids and classes, with an entry for each class or map value that a sample has."""
    if source.catalog.schema.has_label_maps:
        found = survey(source.catalog.without_images(), "reading label maps", "values", _map_values)
        lists = blocks.whole(found["values"])
        return pc.list_parent_indices(lists).to_numpy(), lists.flatten().to_numpy()
    if (values := values_of(source)) is None:
        return np.empty(0, int), np.empty(0, int)
    if values.ndim == 2:
        return np.nonzero(values)
    return np.flatnonzero(values >= 0), values[values >= 0]


def present_in(*sources: ingest.Source) -> list[int]:
    """The classes or map values that occur, in order."""
    return [*np.unique(np.concatenate([occurrences(source)[1] for source in sources])).tolist()]


def _map_values(block: pa.Table) -> pa.Table:
    maps, values = blocks.cells_of(block, LABEL), [np.empty(0, int)] * len(block)
    for row in np.flatnonzero(block[blocks.FAILURE].is_null()).tolist():
        with suppress(BadSample):  # the loader will name it
            pixels = maps(row).value
            if not isinstance(pixels, np.ndarray):
                pixels = decode_label_map(pixels, exif=True)
            values[row] = pc.unique(pixels.ravel()).to_numpy().astype(int)
    return pa.table({"values": pa.array(values, pa.list_(pa.int64()))})


def numbered_classes(options: argparse.Namespace, train: ingest.Source) -> list[str]:
    """Names for a classifier's classes, where the data has only their numbers."""
    if (values := values_of(train)) is None or values.max(initial=-1) < 0:
        raise _no_labels(options)
    return _numbers(options, values.shape[1] if values.ndim == 2 else values.max() + 1)


def for_classifier(options: argparse.Namespace, splits: Sequence[ingest.Source]) -> Targets:
    """The first of the splits is trained on."""
    found = [values for split in splits if (values := values_of(split)) is not None]
    if not present_in(splits[0]):
        raise _no_labels(options)
    classes, trained = splits[0].classes or [], found[0]
    trained = trained if trained.ndim == 2 else trained[trained >= 0]
    if (trained == trained[0]).all():
        raise ingest.SourceError(
            f"all training images of {options.data} have the same label; a classifier needs two"
        )
    if any(values.shape[1:] != trained.shape[1:] for values in found):
        raise ingest.SourceError(f"the splits of {options.data} have different kinds of label")
    if trained.ndim == 1 or all(np.allclose(rows.sum(1), 1) for rows in found):
        return Targets(classes)
    if trained.shape[1] != len(classes) or any(((r != 0) & (r != 1)).any() for r in found):
        raise ingest.SourceError(
            f"the labels of {options.data} are lists of numbers, but not a 0 or 1 for each class. "
            "Name a column of classes or tags with --label"
        )
    _log.info("images have any number of %d tags: training a multi-label classifier", len(classes))
    return Targets(classes, multi_label=True)


def for_segmenter(options: argparse.Namespace, splits: Sequence[ingest.Source]) -> Targets:
    """The first of the splits is trained on."""
    names, values = splits[0].classes, present_in(*splits)
    is_ade20k = _is_ade20k(options.data, splits[0])
    first = int(is_ade20k if options.ignore_zero is None else options.ignore_zero)
    most = max([0, *(value for value in values if value != UNLABELLED)])
    if names and not options.classes:
        classes = names[first:]
    elif UNLABELLED in values[1:] and np.diff(values).min() >= _GREY_STEP and not options.classes:
        raise ingest.ConfigError(
            f"the label maps of {options.data} hold {values}, which look like shades of grey. "
            f"If each is a class, pass --palette {' '.join(map(str, values))}; "
            f"if {UNLABELLED} means unlabelled, pass --classes {most + 1 - first}"
        )
    else:
        classes = _numbers(options, max(most, _ADE20K_CLASSES * is_ade20k) + 1 - first)
    if most >= len(classes) + first:
        raise ingest.ConfigError(
            f"a label map holds the value {most}; pass --classes {most + 1 - first}"
        )
    if sum(0 <= value - first < len(classes) for value in present_in(splits[0])) < 2:
        raise ingest.SourceError(
            f"the training maps of {options.data} hold fewer than two classes"
            + ", since 0 is ignored; --no-ignore-zero counts it" * first
        )
    meaning = "marks unlabelled pixels" if first else "is a class; --ignore-zero leaves it out"
    _log.info("segmenting %d classes. The value 0 %s", len(classes), meaning)
    return Targets(classes, ignores_zero=bool(first))


def _is_ade20k(location: str, source: ingest.Source) -> bool:
    """By its class names, or else by the name of its folder or its files."""
    if source.classes:
        return source.classes[1:4] == _ADE20K_FIRST_NAMES
    folder = PurePosixPath(location)
    folder = folder.parent if split_meant(folder.name) else folder
    return any(_ADE20K_NAME.search(path.name) for path in (folder, PurePosixPath(source.name(0))))


def _numbers(options: argparse.Namespace, count: int) -> list[str]:
    if count > _MOST_UNNAMED_CLASSES:
        raise ingest.SourceError(f"{options.data} has the class id {count - 1}, which is too large")
    return [str(number) for number in range(options.classes or count)]


def _no_labels(options: argparse.Namespace) -> ingest.SourceError:
    return ingest.SourceError(
        f"{options.data} has no labels to train on; lay it out as train/<class>/<image>, "
        "or name a column of classes with --label"
    )
