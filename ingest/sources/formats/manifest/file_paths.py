"""Finds the files that a manifest's cells name, however they were written."""

import logging
import os
import posixpath
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ingest.errors import SourceError
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.walk import (
    IMAGE_EXTENSIONS,
    PATH,
    VIDEO_EXTENSIONS,
    Paths,
    Walker,
    is_image_or_video_name,
    path_column,
)
from ingest.sources.labels.classes import NameRow
from ingest.sources.readers.files import join
from ingest.sources.split_names import split_meant, summarise

TABLE_FOLDERS = "annotations", "labels"
_SPOT_CHECKS = 256
_MOST_FOLDERS = 64
ENDINGS = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS
_ENDING = f"(?i)({'|'.join(map(re.escape, sorted(ENDINGS)))})$"
_ABSOLUTE = re.compile(r"([a-z]:)?/")
_log = logging.getLogger("ingest")


def is_file(root: Location, path: str) -> bool:
    return root.storage.is_file(join(root.path, path))


def resolved(
    root: Location,
    paths: pa.Array,
    rows: np.ndarray,
    splits: Sequence[str],
    name_row: NameRow,
    may_lack: bool = False,
) -> pa.Array:
    """Rewrites the paths of `rows` to start from `root`. `splits` has each row's split, or "".

    With `may_lack`, a path that fits no file stays as it is, if others fit.
    """
    # Checking every file would be slow, but some show whether the paths start from here.
    is_odd = pc.or_(
        pc.match_substring(paths, "\\"), pc.invert(pc.match_substring_regex(paths, _ENDING))
    )
    probes = [*rows[:: -(-len(rows) // _SPOT_CHECKS)], rows[np.asarray(is_odd)[rows].argmax()]]
    probed = [*Paths(paths.take(probes))]
    found = root.storage.map(partial(is_file, root), probed)
    if all(found):
        return paths
    lost = found.index(False)

    def moved(lead: str, path: str) -> str:
        return lead + path.replace("\\", "/").lstrip("/")

    for lead in ("", "../"):  # lists often lie in a folder of their own
        if all(is_file(root, moved(lead, path)) for path in (probed[lost], *probed)):
            return path_column(moved(lead, path) for path in Paths(paths))
    images = _Images(root, {*map(stem_key, probed)})
    is_anchored = any(found)

    def find(row: int, path: str) -> str:
        wanted = _plain(path)
        fitting = _fitting(wanted, images.named_like(wanted), splits[row], is_anchored)
        if (path in fitting and not images.lead) or (len(fitting) != 1 and is_file(root, path)):
            return path
        if not fitting and may_lack and (is_anchored or images.has_any):
            return path
        if not fitting:
            where = root.storage.uri(join(root.path, path))
            raise SourceError(
                f"{name_row(row)}: cannot read {where}: No such file or directory. "
                "If the paths start from another folder, name it with root="
            )
        if len(fitting) > 1:
            raise SourceError(
                f"{name_row(row)}: {path!r} could be {summarise(fitting, 3)}. "
                "Write the whole path, or name the images' folder with root="
            )
        return images.lead + fitting[0]

    example = find(probes[lost], probed[lost])
    _log.info("%s: %r is %s, and so on", name_row(probes[lost]), probed[lost], example)
    is_chosen = np.zeros(len(paths), bool)
    is_chosen[rows] = True
    return path_column(find(row, p) if is_chosen[row] else p for row, p in enumerate(Paths(paths)))


def _plain(path: str) -> str:
    """Normalises a path's case and accents, which Windows and macOS do not tell apart."""
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/").lower())


def _without_ending(path: str) -> str:
    return path.rpartition(".")[0] if is_image_or_video_name(path) else path


def stem_key(path: str) -> int:
    """Returns a key that is the same with or without the file's folder and ending."""
    return _key(_plain(path), 1)


def _key(path: str, depth: int) -> int:
    """Hashes a path's last names. A collision only gives one candidate too many."""
    return hash(tuple(_without_ending(path).split("/")[-depth:]))


class _Images:
    """The images below a folder.

    It may be a home folder, so it is listed only if a quick look finds one.
    """

    def __init__(self, root: Location, stems: set[int]) -> None:
        self._paths, self.lead = path_column([]), ""
        if root.name.lower() in TABLE_FOLDERS and not root.first_with_images:
            root, self.lead = root.above, "../"
        near = (part for name in root.folders[:_MOST_FOLDERS] for part in root.below(name).tree())
        names = (name for location in chain([root], near) for name in location.images)
        self.has_any = any(stem_key(name) in stems for name in names)
        if self.has_any:
            walker = Walker(root.storage, root.request.media or "images")
            self._paths = walker.images_below(root.path, "")[PATH].combine_chunks()
        self._indexes: dict[int, tuple[Any, np.ndarray]] = {}

    def named_like(self, wanted: str) -> list[str]:
        """Finds images of this name.

        Many classes may have a 0001.jpg, so the last folder counts too.
        """
        depth = 2 if "/" in wanted else 1
        if depth not in self._indexes:
            keys = np.fromiter((_key(_plain(path), depth) for path in Paths(self._paths)), np.int64)
            self._indexes[depth] = np.sort(keys).data, np.argsort(keys, kind="stable")
        ordered, rows = self._indexes[depth]
        return [
            os.fsdecode(self._paths[row].as_py())
            for key in {_key(wanted, 1), _key(wanted, depth)}
            for row in rows[bisect_left(ordered, key) : bisect_right(ordered, key)].tolist()
        ]


def _fitting(wanted: str, paths: list[str], split: str, is_anchored: bool) -> list[str]:
    """Keeps the candidates that fit.

    If other paths start at the root, no other folder may stand in.
    """

    def fit(path: str) -> int:
        own = _plain(path) if is_image_or_video_name(wanted) else _without_ending(_plain(path))
        if own == wanted:
            return 1 << 16
        if is_anchored:
            return 0
        if _ABSOLUTE.match(wanted):  # on the machine that wrote it
            return len(own) if wanted.endswith(f"/{own}") else 0
        if not own.endswith(f"/{wanted}"):
            return 0
        splits = {*map(split_meant, own.split("/")[:-1])} - {None}
        if split in splits:
            return 3
        return 1 if split and splits else 2  # another split's folder fits worst

    fits = [*map(fit, paths)]
    best = max(fits, default=0)
    return [path for path, own in zip(paths, fits, strict=True) if own == best > 0]
