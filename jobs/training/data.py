"""Finds the splits to train and validate on, and their classes."""

import argparse
import logging
from typing import NamedTuple

import ingest
from actors.kinds import Volume
from ingest.sources.scanning import class_ids
from jobs.options import has_split, main_split, open_data

_MOST_UNNAMED_CLASSES = 1 << 20
_ADE20K_CLASSES = 150
_log = logging.getLogger("ingest")


class Data(NamedTuple):
    train: ingest.Source
    validation: ingest.Source | None
    classes: list[str]


def open_splits(options: argparse.Namespace, held_out: float) -> Data:
    """`held_out` is the share to validate on where the data has no split for that."""
    split = main_split(options)
    train = open_data(options, split)
    schema = train.catalog.schema
    if (are_volumes := isinstance(schema.lead, Volume)) != (options.recipe == "nnunet"):
        raise ingest.ConfigError(
            f"{options.data} holds volumes; train on them with --recipe nnunet"
            if are_volumes
            else f"--recipe nnunet needs the output of `ingest prepare`, not {options.data}"
        )
    if are_volumes:
        if "label" not in schema or not train.classes:
            raise ingest.SourceError(f"{options.data} has no labels; prepare it with --mode train")
        return Data(train, open_data(options, options.val_split or "val"), train.classes)
    if options.mode == "pretrain":
        return Data(train if train.classes else open_data(options, split, label=False), None, [])
    segments = options.recipe == "ade20k"
    if segments != schema.has_label_maps:
        raise ingest.ConfigError(
            f"{options.data} has no label maps, which --recipe ade20k needs"
            if segments
            else f"{options.data} has label maps; train on them with --recipe ade20k"
        )
    if segments:  # the files' 0 is ignored
        names = train.classes[1:] if train.classes and not options.classes else None
        classes = names or _numbers(options.classes or _ADE20K_CLASSES)
    else:
        classes = train.classes or _numbered_classes(options, train)
        train = train if train.classes else open_data(options, split, classes=classes)
    usual = [name for name in ("val", "test") if split and has_split(options, name)]
    for split in [options.val_split] if options.val_split else usual:
        validation = open_data(options, split, classes=train.classes)
        ids = None if segments else class_ids(validation.catalog)
        if validation.catalog.schema.has_label_maps if ids is None else (ids >= 0).any():
            return Data(train, validation, classes)
        _log.warning("the %s split has no labels, so it cannot validate", split)
    if held_out:
        train, validation = train.split([1 - held_out, held_out], seed=options.seed)
        _log.info("holding out %s images to validate on", f"{len(validation):,}")
        return Data(train, validation if len(validation) else None, classes)
    _log.warning(
        "%s has no labelled val, validation or test split: not validating. "
        "--val-share 0.2 holds some images out",
        options.data,
    )
    return Data(train, None, classes)


def _numbered_classes(options: argparse.Namespace, train: ingest.Source) -> list[str]:
    if (ids := class_ids(train.catalog)) is None or ids.max() < 0:
        raise ingest.SourceError(
            f"{options.data} has no labels to train on; lay it out as train/<class>/<image>, "
            "or name a column of classes with --label"
        )
    if ids.max() >= _MOST_UNNAMED_CLASSES:
        raise ingest.SourceError(f"{options.data} has the class id {ids.max()}, which is too large")
    return _numbers(options.classes or ids.max() + 1)


def _numbers(count: int) -> list[str]:
    return [str(number) for number in range(count)]
