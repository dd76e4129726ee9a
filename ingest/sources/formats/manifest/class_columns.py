"""A table with a column for each class, which holds 1 for the images that show it."""

from dataclasses import replace

import numpy as np

from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.formats.detection.classes import with_shared_classes
from ingest.sources.formats.manifest.samples import Manifest
from ingest.sources.formats.manifest.sheets import FLAGS
from ingest.sources.labels.classes import Labels, distinct, renumbering
from ingest.sources.split_names import summarise

_HEAD_ROWS = 32


def open_class_columns(manifest: Manifest, is_whole: bool, is_guess: bool) -> Catalog:
    """Opens its images with tags. The last two arguments are those of `Manifest.open`."""
    request, names = manifest.request, manifest.class_columns

    def classes_of(path: str) -> list[str]:
        return Manifest(replace(request, split=None), path, _HEAD_ROWS).class_columns

    classes = with_shared_classes(request, manifest.path, names, classes_of).classes or names
    table = manifest.with_columns(names)
    values = np.zeros((len(manifest), len(classes)), bool)
    for name, label in zip(names, renumbering(names, classes), strict=True):
        cells, rows = distinct(table.texts(name))
        flags = np.array([FLAGS.get(cell.lower(), -1) for cell in cells])[rows]
        for row in manifest.rows[flags[manifest.rows] < 0][:1]:
            raise SourceError(
                f"{manifest.name_row(row)}: {name!r} is {cells[rows[row]]!r:.40}, but 0 or 1 in "
                f"the first rows. Mend it, or choose numbers among {summarise(names)} with label="
            )
        values[:, label] = flags == 1
    return table.open(is_whole, is_guess, Labels(values, classes))
