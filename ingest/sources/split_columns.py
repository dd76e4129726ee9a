"""A split that is given for each row."""

import difflib
import logging
import unicodedata
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pyarrow as pa

from ingest.sources import columns
from ingest.sources.labels import distinct
from ingest.sources.splits import find_split, is_split_name, split_meant, summarise

_NAMES = ("split", "set", "subset", "partition", "data_set", "dataset", "phase", "stage", "usage")
_FLAGS = {
    "is_valid": ("train", "val"),
    "is_val": ("train", "val"),
    "is_test": ("train", "test"),
    "is_train": ("test", "train"),
    "is_training_img": ("test", "train"),
}
"""The splits that false and true stand for."""
SPLIT_NAMES = (_NAMES[0], *_FLAGS, *_NAMES[1:])
_TRUTH = {"false": 0, "0": 0, "no": 0, "true": 1, "1": 1, "yes": 1}
_MOST_NAMED = 8
_log = logging.getLogger("ingest")


def column_among(names: Collection[str]) -> str | None:
    return columns.match(SPLIT_NAMES, names)


def splits_in(name: str, values: pa.Array, names: Sequence[str] | None = None) -> list[str]:
    """Each row's. Empty if the column is about something else. `names` are those of its ids."""
    if pa.types.is_nested(values.type) or pa.types.is_null(values.type):
        return []
    found, rows = distinct(values)
    if names:
        found = [*map(dict(enumerate(names)).get, found)]
    texts = ["" if value is None else _plain(str(value)) for value in found]
    if flag := columns.match([name], _FLAGS):
        texts = [_FLAGS[flag][_TRUTH[text]] if text in _TRUTH else "" for text in texts]
    elif not (columns.match(["split"], [name]) or any(map(is_split_name, texts))):
        return []
    splits: list[str] = np.array(texts, object)[rows].tolist()
    return splits


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().rstrip(".").lower()


def shown(splits: Iterable[str]) -> list[str]:
    """One name for each; none unless some name is a usual one."""
    names = {split_meant(split) or split: split for split in sorted({*splits} - {""})}
    return [*names.values()] if any(map(split_meant, names)) else []


def rows_of(split: str, splits: Sequence[str], where: str, ignored: dict[str, int]) -> np.ndarray:
    """Rows may spell one split in several ways. Those with none are counted in `ignored`."""
    names = {*splits} - {""}
    wanted = {n for n in names if is_split_name(n) and split_meant(n) == split_meant(split)}
    if not wanted or not is_split_name(split):
        wanted = {find_split(_plain(split), names, where)}
    unusual = sorted(name for name in names - wanted if not split_meant(name))
    misspelt = difflib.get_close_matches(min(wanted), [*filter(str.isalpha, unusual)], cutoff=0.78)
    marked = [name for name in unusual if is_split_name(split) and min(wanted) in name]
    for name in [*misspelt, *marked[:_MOST_NAMED]]:
        ignored[f"rows of the split {name!r}"] = splits.count(name)
    if blank := splits.count(""):
        ignored["rows without a split"] = blank
    return np.flatnonzero([own in wanted for own in splits])


def report_joined(where: str, splits: Iterable[str]) -> None:
    if len(names := shown(splits)) > 1:
        _log.warning("%s: opened the splits %s as one; split= chooses", where, summarise(names))
