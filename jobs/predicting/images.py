"""Finds every image to predict: those of each split, and those that lie beside the splits."""

import argparse
import logging
import os

import ingest
from ingest.sources.pairing import MAP_FOLDER
from ingest.sources.splits import match_split
from ingest.sources.walking import is_hidden, is_image_name
from jobs.encoded import probe
from jobs.options import all_splits, open_data
from jobs.outputs import Output

_FOLDERS_OF_IMAGES = "images", "class_folders"
_log = logging.getLogger("ingest")


def open_images(options: argparse.Namespace) -> ingest.Source:
    """Without labels, so that a missing or bad one costs no prediction."""
    if is_image_name(options.data) and os.path.isfile(options.data):
        return ingest.open([options.data])
    parts = {split: open_data(options, split, label=False) for split in all_splits(options)}
    if None not in parts and not options.split:
        parts |= _beside(options, parts)
    if len(parts) > 1:
        sizes = (f"{split} ({len(part):,})" for split, part in parts.items())
        _log.info("predicting %s; --split chooses one", ", ".join(sizes))
    filled = [*filter(len, parts.values())] or [*parts.values()][:1]
    source = ingest.mix(filled, weights=[1] * len(filled)) if len(filled) > 1 else filled[0]
    probe(source, options.data)
    return source


def _beside(
    options: argparse.Namespace, splits: dict[str | None, ingest.Source]
) -> dict[str | None, ingest.Source]:
    """The images that belong to no split."""
    taken = {part.name(sample) for part in splits.values() for sample in range(len(part))}

    def rest(source: ingest.Source) -> ingest.Source:
        return source.select(n for n in range(len(source)) if source.name(n) not in taken)

    found: dict[str | None, ingest.Source] = {}
    if all(part.format in _FOLDERS_OF_IMAGES for part in splits.values()):
        found["the rest"] = rest(open_data(options, None, label=False, format="images"))
    else:
        for folder in _folders_beside(options, [*filter(None, splits)], min(taken, default="")):
            try:
                found[folder] = rest(open_data(options, folder, label=False))
            except (ingest.SourceError, ingest.ConfigError) as error:
                _log.warning("the folder %s is not predicted: %s", folder, error)
    return {name: part for name, part in found.items() if len(part)}


def _folders_beside(options: argparse.Namespace, splits: list[str], sample: str) -> list[str]:
    """The siblings of the split's folder in which this sample lies, except those of label maps."""
    place = Output.at(options.data)
    for name in sample.removeprefix(f"{place}/").split("/")[:-1]:
        if match_split(name, splits):
            others = (n for n in place.listing().folders if not match_split(n, splits))
            return sorted(n for n in others if not (is_hidden(n) or MAP_FOLDER.fullmatch(n)))
        place = place.below(name)
    return []
