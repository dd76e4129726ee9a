"""Bytes: listing a dataset and reading its samples."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ingest import _pickling, arguments
from ingest.errors import ConfigError, SourceError
from ingest.sources.base import Source
from ingest.sources.folders import open_folder

__all__ = ["Source", "open"]

_LABELLED = {None: None, "class_folders": True, "images": False}
_log = logging.getLogger("ingest")


def open(
    location: str | os.PathLike[str],
    *,
    split: str | None = None,
    format: str | None = None,
    classes: Sequence[str] | None = None,
    columns: Sequence[str] = (),
    **options: Any,
) -> Source:
    """List a dataset. Without `split`, `location` is the split's own folder.

    `format` is "class_folders" or "images" (unlabelled), and is recognised if left out.
    `classes` gives the class names in label order, instead of the sorted folder names.
    """
    _pickling.allow_torch_classes()
    location = os.path.expanduser(location)
    arguments.choice("format", format, _LABELLED)
    if options:
        raise ConfigError(f"image folders take no option {', '.join(options)}")
    if columns:
        raise ConfigError(f"image folders have no columns, so {columns!r} cannot be chosen")
    if classes is not None:
        _check_classes(classes)
    if "://" in location:
        raise SourceError(f"{location}: only local and mounted folders can be opened")
    source = open_folder(location, split=split, labelled=_LABELLED[format], classes=classes)
    if source.ignored:
        counts = ", ".join(f"{count} {reason}" for reason, count in source.ignored.items())
        _log.info("%s: %d images; ignored %s", location, len(source), counts)
    return source


def _check_classes(classes: Sequence[str]) -> None:
    if isinstance(classes, str | set) or not all(isinstance(name, str) for name in classes):
        raise ConfigError(f"classes must be a list of names in label order, not {classes!r:.80}")
    if repeated := [name for name, count in Counter(list(classes)).items() if count > 1]:
        raise ConfigError(f"classes names {repeated[0]!r} more than once")
