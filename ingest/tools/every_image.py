"""Finds every image to predict: those of each split, and those that lie beside the splits."""

import logging
import os
from typing import Any

import ingest
from ingest.sources.discovery.walk import is_hidden, is_image_name
from ingest.sources.formats.segmentation.matcher import MAP_FOLDER
from ingest.sources.open import chosen_splits
from ingest.sources.split_names import match_split
from ingest.tools.outputs import Output
from ingest.tools.spot_check import probe

_FOLDERS_OF_IMAGES = "images", "class_folders"
_log = logging.getLogger("ingest")


def open_every_image(location: str, *, split: str | None = None, **options: Any) -> ingest.Source:
    """Opens the images of all splits and those beside them, without labels, as one source.

    Args:
        location: A dataset, or one image file.
        split: The only split to open.
        **options: They go to `ingest.open`.

    Raises:
        SourceError: The location holds no images.
    """
    options["label"] = False
    if is_image_name(location) and os.path.isfile(location):
        return ingest.open([location])
    parts = {
        split: ingest.open(location, split=split, **options)
        for split in chosen_splits(location, split, **options)
    }
    if None not in parts and not split:
        parts |= _beside(location, options, parts)
    if len(parts) > 1:
        sizes = (f"{split} ({len(part):,})" for split, part in parts.items())
        _log.info("predicting %s", ", ".join(sizes))
    filled = [*filter(len, parts.values())] or [*parts.values()][:1]
    source = ingest.mix(filled, weights=[1] * len(filled)) if len(filled) > 1 else filled[0]
    probe(source, location)
    return source


def _beside(
    location: str, options: dict[str, Any], splits: dict[str | None, ingest.Source]
) -> dict[str | None, ingest.Source]:
    """Returns the images that belong to no split."""
    taken = {part.name(sample) for part in splits.values() for sample in range(len(part))}

    def rest(source: ingest.Source) -> ingest.Source:
        return source.select(n for n in range(len(source)) if source.name(n) not in taken)

    found: dict[str | None, ingest.Source] = {}
    if all(part.format in _FOLDERS_OF_IMAGES for part in splits.values()):
        as_images: dict[str, Any] = options | {"format": "images"}
        found["the rest"] = rest(ingest.open(location, **as_images))
    else:
        for folder in _folders_beside(location, [*filter(None, splits)], min(taken, default="")):
            try:
                found[folder] = rest(ingest.open(location, split=folder, **options))
            except (ingest.SourceError, ingest.ConfigError) as error:
                _log.warning("the folder %s is not predicted: %s", folder, error)
    return {name: part for name, part in found.items() if len(part)}


def _folders_beside(location: str, splits: list[str], sample: str) -> list[str]:
    """Returns the siblings of the split's folder in which this sample lies, except those of
    label maps."""
    place = Output.at(location)
    for name in sample.removeprefix(f"{place}/").split("/")[:-1]:
        if match_split(name, splits):
            others = (n for n in place.listing().folders if not match_split(n, splits))
            return sorted(n for n in others if not (is_hidden(n) or MAP_FOLDER.fullmatch(n)))
        place = place.below(name)
    return []
