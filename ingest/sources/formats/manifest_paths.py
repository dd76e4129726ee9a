"""Finds the files that a manifest's cells name, however they were written."""

import logging
import os
import posixpath
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

from actors.failures import Unreadable
from ingest.errors import SourceError
from ingest.sources.files import join
from ingest.sources.labels import NameRow
from ingest.sources.places import Place
from ingest.sources.splits import split_meant, summarise
from ingest.sources.walking import PATH, Walker, is_image_name

_SPOT_CHECKS = 256
_MOST_FOLDERS = 64
_ABSOLUTE = re.compile(r"([a-z]:)?/")
_log = logging.getLogger("ingest")


def is_file(root: Place, path: str) -> bool:
    with suppress(Unreadable):
        return "\0" not in path and root.storage.stat(join(root.path, path)) is not None
    return False


def resolved(
    root: Place, paths: list[str], rows: Sequence[int], splits: Sequence[str], name_row: NameRow
) -> list[str]:
    """`paths`, with those of `rows` as they start from `root`. `splits` has each row's, or ""."""
    # Checking every file would be slow, but some show whether the paths start from here.
    odd = (row for row in rows if "\\" in paths[row] or not is_image_name(paths[row]))
    probes = [*rows[:: -(-len(rows) // _SPOT_CHECKS)], next(odd, rows[0])]
    found = root.storage.map(lambda row: is_file(root, paths[row]), probes)
    if all(found):
        return paths
    lost = probes[found.index(False)]
    for lead in ("", "../"):  # lists often lie in a folder of their own
        moved = [lead + path.replace("\\", "/").lstrip("/") for path in paths]
        if is_file(root, moved[lost]) and all(is_file(root, moved[row]) for row in probes):
            return moved
    by_stem = _images_by_stem(root, {_stem(_plain(paths[row])) for row in rows})
    result = [*paths]
    for row in rows if by_stem else [lost]:
        wanted = _plain(paths[row])
        fitting = _fitting(wanted, by_stem.get(_stem(wanted), []), splits[row], any(found))
        if paths[row] in fitting or (len(fitting) != 1 and is_file(root, paths[row])):
            continue
        if not fitting:
            where = root.storage.uri(join(root.path, paths[row]))
            raise SourceError(
                f"{name_row(row)}: cannot read {where}: No such file or directory. "
                "If the paths start from another folder, name it with root="
            )
        if len(fitting) > 1:
            raise SourceError(
                f"{name_row(row)}: {paths[row]!r} could be {summarise(fitting, 3)}. "
                "Write the whole path, or name the images' folder with root="
            )
        result[row] = fitting[0]
    _log.info("%s: %r is %s, and so on", name_row(lost), paths[lost], result[lost])
    return result


def _plain(path: str) -> str:
    """Windows and macOS tell neither letter cases nor forms of an accent apart."""
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/").lower())


def _without_ending(path: str) -> str:
    return path.rpartition(".")[0] if is_image_name(path) else path


def _stem(path: str) -> str:
    return _without_ending(posixpath.basename(path))


def _images_by_stem(root: Place, stems: set[str]) -> dict[str, list[str]]:
    """Empty unless a quick look finds one: the manifest may lie in a home folder."""
    near = (root.below(name).first_with_images for name in root.folders[:_MOST_FOLDERS])
    names = (name for place in (root, *filter(None, near)) for name in place.images)
    found: dict[str, list[str]] = {}
    if any(_stem(_plain(name)) in stems for name in names):
        listed = Walker(root.storage).images_below(root.path, "")[PATH].to_pylist()
        for path in map(os.fsdecode, listed):
            if (stem := _stem(_plain(path))) in stems:
                found.setdefault(stem, []).append(path)
    return found


def _fitting(wanted: str, paths: list[str], split: str, is_anchored: bool) -> list[str]:
    """Once some paths `is_anchored` at the root, no other folder may stand in for a lost file."""

    def fit(path: str) -> int:
        own = _plain(path) if is_image_name(wanted) else _without_ending(_plain(path))
        if own == wanted:
            return 1 << 16
        if is_anchored:
            return 0
        if _ABSOLUTE.match(wanted):  # on the machine that wrote it
            return len(own) * wanted.endswith(f"/{own}")
        splits = {*map(split_meant, own.split("/")[:-1])} - {None}
        is_other = bool(split and splits) and split not in splits
        return own.endswith(f"/{wanted}") * (1 if is_other else 3 if split in splits else 2)

    fits = [*map(fit, paths)]
    return [path for path, own in zip(paths, fits, strict=True) if own == max(fits) > 0]
