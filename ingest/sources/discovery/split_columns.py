"""Splits that are given row by row. They are joined only if the user asks for `split="all"`."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import compress, takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ingest.errors import SourceError
from ingest.sources.discovery.shard_lists import of_split, split_of, splits_named
from ingest.sources.labels import columns
from ingest.sources.labels.classes import NameRow, distinct
from ingest.sources.request import Request
from ingest.sources.split_names import (
    find_split,
    is_split_name,
    match_split,
    split_meant,
    summarise,
)

ALL = "all"
_SURE_NAMES = ("split", "splits", "split_name", "data_split", "dataset_split", "train_test_split")
"""Columns that hold splits, whatever their values are called."""
_LIKELY_NAMES = ("set", "subset", "partition", "data_set", "dataset", "phase", "stage", "usage")
"""Columns that hold splits if one of their values has a split's name."""
_POSSIBLE_NAMES = (
    *("fold", "mode", "group", "type", "set_type", "image_set", "train_test", "train_val"),
)
"""Columns that hold splits if their values name several."""
_FLAGS = {
    **dict.fromkeys(("is_valid", "is_val", "is_validation"), ("train", "val")),
    "is_test": ("train", "test"),
    **dict.fromkeys(
        ("is_train", "is_training", "is_training_img", "is_training_image"), ("test", "train")
    ),
}
"""The splits that false and true stand for."""
SPLIT_NAMES = (*_SURE_NAMES, *_FLAGS, *_LIKELY_NAMES, *_POSSIBLE_NAMES)
_MOST_SPLITS = 256
_TRUTH = {"false": 0, "0": 0, "0.0": 0, "no": 0, "true": 1, "1": 1, "1.0": 1, "yes": 1}

SplitsOfFiles = Callable[[list[str]], list[str]]
"""Gives the names of the splits in these files' rows."""


def columns_among(names: Collection[str], likely: bool = True) -> list[str]:
    """Returns the columns whose names suggest splits, best first.

    Without `likely`, only the sure ones.
    """
    wanted = SPLIT_NAMES if likely else (*_SURE_NAMES, *_FLAGS)
    return [found for name in wanted if (found := columns.match([name], names))]


def splits_in(name: str, values: pa.Array, names: Sequence[str] | None = None) -> list[str]:
    """Returns each row's split, or nothing if the column holds none.

    `names` are those of its ids.
    """
    if pa.types.is_nested(values.type) or pa.types.is_null(values.type):
        return []
    if len(values.unique()) > _MOST_SPLITS:
        return []
    found, rows = distinct(values)
    if names:
        found = [*map(dict(enumerate(names)).get, found)]
    texts = ["" if value is None else _plain(str(value)) for value in found]
    if flag := columns.match([name], _FLAGS):
        texts = [_FLAGS[flag][_TRUTH[text]] if text in _TRUTH else "" for text in texts]
        holds_splits = True
    elif columns.match([name], _LIKELY_NAMES):
        # CelebA numbers its splits in a column "partition".
        is_numbered = columns.plain(name) == "partition" and {*texts} <= {*"012"}
        holds_splits = is_numbered or any(map(is_split_name, texts)) or _meanings(texts) > 1
    else:
        are_mostly_splits = 2 * len([*filter(split_meant, texts)]) >= len(texts)
        is_sure = bool(columns.match([name], _SURE_NAMES))
        holds_splits = is_sure or (are_mostly_splits and _meanings(texts) > 1)
    return np.array(texts, object)[rows].tolist() if holds_splits and any(texts) else []


def splits_of_paths(paths: pa.Array) -> list[str]:
    """Returns each row's split by its file's folder, or nothing if no folder names a split."""
    if not pc.match_substring_regex(paths, "(?i)(train|val|test).*/").true_count:
        return []
    folders, rows = distinct(pc.replace_substring_regex(paths, "[^/]*$", "", max_replacements=1))
    ways = [folder.decode(errors="replace").split("/") for folder in folders]
    # A folder that all share, as in /home/test/, counts only if there are no splits below it.
    shared = [*takewhile(lambda names: len({*names}) == 1, zip(*ways, strict=False))]
    for start in (len(shared), 0):
        names = [next(filter(split_meant, way[start:]), "") for way in ways]
        if _meanings(names) > 1:
            break
    return np.array(names, object)[rows].tolist() if any(names) else []


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().rstrip(".").lower()


def _meanings(names: Iterable[str]) -> int:
    """Returns how many of train, val and test these names stand for."""
    return len({*map(split_meant, names)} - {None})


def shown(splits: Iterable[str]) -> list[str]:
    """Returns one name for each split, however the rows spell it."""
    names = sorted({*splits} - {""})
    return [*{split_meant(name) if is_split_name(name) else name: name for name in names}.values()]


def chosen_rows(
    request: Request, splits: Sequence[str], where: str, name_row: NameRow
) -> tuple[np.ndarray | None, dict[str, int]]:
    """Returns the rows of the chosen split, or None for all, and counts of those left out.

    `splits` has each row's split, and `where` names what lists the rows.
    """
    split, names = request.split, {*splits}
    if split == ALL and ALL not in names:
        return None, {}
    if split is None:
        # A train.csv may be divided further, for example into numbered folds.
        is_subdivided = split_of(where) and not _meanings(names)
        if len(shown(names)) + ("" in names) > 1 and not is_subdivided:
            others = " and rows without one" if "" in names else ""
            raise SourceError(
                f"{where} holds the splits {summarise(shown(names))}{others}. Open it with split= "
                f"to choose one, or with split={ALL!r} for all rows"
            )
        return None, {}
    if not splits:
        raise SourceError(f"{where} has no splits in its rows, so leave split= out")
    wanted = {n for n in names if is_split_name(n) and split_meant(n) == split_meant(split)}
    if not wanted or not is_split_name(split):
        wanted = {find_split(split if split in names else _plain(split), names - {""}, where)}
    ignored: dict[str, int] = {}
    for name in sorted(_misspellings(min(wanted), names) | (names & {""})):
        rows = compress(range(len(splits)), map(name.__eq__, splits))
        reason = f"rows of the misspelt split {name!r}" if name else "rows without a split"
        ignored |= request.leave_out(where, reason, [*map(name_row, rows)])
    return np.flatnonzero([own in wanted for own in splits]), ignored


def with_stand_ins(column: pa.Array, rows: np.ndarray) -> pa.Array:
    """Keeps the values of these rows, and gives every other row the value of the first of them."""
    stand_ins = np.full(len(column), rows[0])
    stand_ins[rows] = rows
    return column.take(stand_ins)


def _misspellings(split: str, names: Collection[str]) -> set[str]:
    if not is_split_name(split):
        return set()
    unusual = [name for name in names if not split_meant(name) and name != "eval"]
    similar = difflib.get_close_matches(split, [*filter(str.isalpha, unusual)], cutoff=0.78)
    return {*similar, *(name for name in unusual if re.sub(r"[\W_]", "", name) == split)}


def splits_of_files(names: list[str], splits_of_rows: SplitsOfFiles) -> list[str]:
    """Returns the splits that the files' names show, and the usual ones among their rows."""
    if not (named := splits_named(names)):
        return splits_of_rows(names)
    found: list[str] = []
    for split in named:
        inner = splits_of_rows(of_split(names, split, ""))
        found += inner if _meanings(inner) > 1 else [split]
    return shown(found)


def chosen_files(
    request: Request, names: list[str], where: str, splits_of_rows: SplitsOfFiles
) -> tuple[Request, list[str]]:
    """Returns the files of the split that was asked for.

    The request keeps it if it must choose rows.
    """
    split, named = request.split, splits_named(names)
    chosen = of_split(names, split, where)
    if split is None or not (chosen or named):
        return request, names
    for files in [chosen] if chosen else (of_split(names, own, where) for own in sorted(named)):
        inner = splits_of_rows(files)
        if _meanings(inner) > 1 and (chosen or match_split(split, inner)):
            other_files = splits_named({*names} - {*files})
            if twice := [name for name in inner if match_split(name, other_files)]:
                raise SourceError(
                    f"{where}: {files[0]} has rows of the split {twice[0]!r}, which also has a "
                    f"file of its own. Open {files[0]} itself, with split= to choose rows or "
                    f"with split={ALL!r} for all"
                )
            return request, files
    if not chosen:
        found = summarise(splits_of_files(names, splits_of_rows))
        raise SourceError(f"{where} has no split {split!r}; it has {found}")
    return replace(request, split=None), chosen
