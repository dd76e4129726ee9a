"""The options of `open` that leave out some of ADE20K's pairs."""

import posixpath
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral

import numpy as np
import pyarrow as pa

from actors import blocks
from ingest.errors import ConfigError
from ingest.sources.catalog import Catalog
from ingest.sources.readers.files import FileCatalog
from ingest.sources.scan import survey
from ingest.sources.wrappers.filter import filtered
from ingest.sources.wrappers.selection import Selection

OUTDOOR = {
    "sky": 3,
    "tree": 5,
    "grass": 10,
    "earth": 14,
    "mountain": 17,
    "sea": 27,
    "river": 61,
    "bridge": 62,
    "hill": 69,
    "land": 95,
    "waterfall": 114,
    "lake": 129,
}
_GREY_FILES = ("00003020", "00001701", "00013508", "00008455")


def without_grey(source: Catalog, with_uids: Callable[[], Catalog]) -> Catalog:
    """Leaves out ADE20K's four grey images, by their files' names or by the column `uid`."""
    if isinstance(source, FileCatalog):
        stems = {f"ADE_train_{number}" for number in _GREY_FILES}
        names = (posixpath.basename(source.name(i)).partition(".")[0] for i in range(len(source)))
        is_grey = [name in stems for name in names]
    else:
        uids = survey(with_uids(), "reading names", "uid", _only_uids)["uid"].cast(pa.string())
        is_grey = [uid in _GREY_FILES for uid in uids.to_pylist()]
    return Selection(source, np.flatnonzero(np.logical_not(is_grey)))


def _only_uids(block: pa.Table) -> pa.Table:
    return block.select(["uid", blocks.FAILURE])


def with_any_of(source: Catalog, subset: Sequence[str | int] | None) -> Catalog:
    if isinstance(subset, str | Integral):
        raise ConfigError(f"subset_labels must be a list of names or numbers, not {subset!r}")
    # Where two classes share a name, the first has it.
    known = {n: label for label, n in reversed([*enumerate(source.classes or ())])} or OUTDOOR
    wanted = set()
    for label in OUTDOOR.values() if subset is None else subset:
        if not isinstance(label, Integral) and str(label).strip() not in known:
            raise ConfigError(f"subset_labels: there is no class {label!r}; its number will do too")
        wanted.add(int(label) if isinstance(label, Integral) else known[str(label).strip()])
    if not source.schema.has_label_maps:
        raise ConfigError("outdoor_only and subset_labels need a source with label maps")
    return filtered(source, partial(_holds_any, sorted(wanted)), None) if wanted else source


def _holds_any(wanted: list[int], label_map: np.ndarray) -> bool:
    return any((label_map == label).any() for label in wanted)
