"""Reads what the labels ask a network to learn: one class, several tags, or a class per pixel."""

import argparse
import logging
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

import ingest
from ingest.tools import class_occurrences, label_values, match_split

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


def present_in(*sources: ingest.Source) -> list[int]:
    """Returns the classes or map values that occur, in order."""
    return [
        *np.unique(np.concatenate([class_occurrences(source)[1] for source in sources])).tolist()
    ]


def numbered_classes(options: argparse.Namespace, train: ingest.Source) -> list[str]:
    """Returns names for a classifier's classes, where the data has only their numbers."""
    if (values := label_values(train)) is None or values.max(initial=-1) < 0:
        raise _no_labels(options)
    return _numbers(options, values.shape[1] if values.ndim == 2 else values.max() + 1)


def for_classifier(options: argparse.Namespace, splits: Sequence[ingest.Source]) -> Targets:
    found = [values for split in splits if (values := label_values(split)) is not None]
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
        largest = max(most, _ADE20K_CLASSES) if is_ade20k else most
        classes = _numbers(options, largest + 1 - first)
    if most >= len(classes) + first:
        raise ingest.ConfigError(
            f"a label map holds the value {most}; pass --classes {most + 1 - first}"
        )
    if sum(0 <= value - first < len(classes) for value in present_in(splits[0])) < 2:
        raise ingest.SourceError(
            f"the training maps of {options.data} hold fewer than two classes"
            + (", since 0 is ignored; --no-ignore-zero counts it" if first else "")
        )
    meaning = "marks unlabelled pixels" if first else "is a class; --ignore-zero leaves it out"
    _log.info("segmenting %d classes. The value 0 %s", len(classes), meaning)
    return Targets(classes, ignores_zero=bool(first))


def _is_ade20k(location: str, source: ingest.Source) -> bool:
    """Recognises ADE20K by its class names, or else by the name of its folder or its files."""
    if source.classes:
        return source.classes[1:4] == _ADE20K_FIRST_NAMES
    folder = PurePosixPath(location)
    is_split = any(match_split(split, [folder.name]) for split in ("train", "val", "test"))
    folder = folder.parent if is_split else folder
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
