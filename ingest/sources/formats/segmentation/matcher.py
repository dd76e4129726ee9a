"""Matches images with their label maps by name."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property

import pyarrow as pa

from ingest.errors import ConfigError, SourceError
from ingest.sources.discovery.walk import PATH, Walker, stem_of
from ingest.sources.labels.classes import Labels
from ingest.sources.readers.files import FileCatalog
from ingest.sources.request import Request
from ingest.sources.split_names import summarise

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "JPEGImages", "img_dir")
MAP_WORDS = (
    r"annot(ations?)?|ann_dir|masks?|labels?|label[_ ]?maps|seg(mentation)?s?|segmentationclass"
    r"|gt|ground[_ ]?truths?|trimaps|1st_manual"
)
MAP_FOLDER = re.compile(rf"(?P<split>.*?)[-_ ]?({MAP_WORDS})", re.IGNORECASE)
_BREAK = re.compile(r"[-_. ](?=[^/]*$)")
_LOOKED_AT = 2048

Keys = list[str | None]
"""For each file, what it has in common with its partner, or None if it takes no part."""


class Pairing:
    """The files below two folders, which may be one.

    The maps' names end in `suffix`, unless `label=` gives another or their names show it. With
    `listed`, only files of these stems count.
    """

    def __init__(
        self,
        request: Request,
        images: str,
        maps: str | None,
        classes: list[str] | None = None,
        *,
        suffix: str | None = None,
        listed: Collection[str] | None = None,
    ) -> None:
        self._request = request
        self._classes = request.classes or classes
        self._roots = [images] if maps is None else [images, maps]
        self._suffix = request.label[0] if request.label else suffix
        self._listed = listed

    @cached_property
    def _listings(self) -> tuple[list[pa.Table], Counter[str]]:
        walker = Walker(self._request.storage)
        tables = {root: walker.images_below(root, "") for root in dict.fromkeys(self._roots)}
        return [tables[root] for root in self._roots], walker.ignored

    @cached_property
    def _names(self) -> list[list[str]]:
        return [[*map(os.fsdecode, table[PATH].to_pylist())] for table in self._listings[0]]

    @cached_property
    def _stems(self) -> list[list[str]]:
        return [[stem_of(name) for name in names] for names in self._names]

    @property
    def is_plausible(self) -> bool:
        """Whether the folders pair up. Otherwise they may be two classes of photographs."""
        are_photographs = all(name.lower().endswith((".jpg", ".jpeg")) for name in self._names[1])
        return not are_photographs or any(_fits(*self._stems))

    def open(self) -> FileCatalog:
        request, root = self._request, self._roots[0]
        if request.columns or request.image or len(request.label or ()) > 1:
            raise ConfigError("folders have no columns, so image=, label= and columns= do not fit")
        (tables, ignored), maps = self._listings, None
        keys: list[Keys] = self._keys() if len(tables) > 1 else [[*self._stems[0]]]
        if self._listed is not None:
            if missing := set(self._listed) - set(keys[0]):
                raise SourceError(f"{request.storage.uri(root)} lacks {summarise(missing, 3)}")
            keys = [[key if key in self._listed else None for key in side] for side in keys]
        if len(keys) == 1 or request.label == ():
            rows = [row for row, key in enumerate(keys[0]) if key is not None]
        else:
            rows, map_rows = self._match(keys)
            maps = tables[1].take(pa.array(map_rows, pa.int64()))
            way = os.fsencode(posixpath.relpath(f"/{self._roots[1]}", f"/{root}"))
            paths = (way + b"/" + path for path in maps[PATH].to_pylist())
            maps = maps.set_column(0, PATH, pa.array(paths, pa.large_binary()))
        if not rows:
            raise SourceError(f"{request.storage.uri(root)} holds no images")
        images = tables[0].take(rows)
        labels = Labels(None, self._classes)
        return FileCatalog(request, root, images, labels, maps=maps, ignored=ignored)

    def _keys(self) -> list[Keys]:
        images, maps = self._stems
        is_one_folder = self._roots[0] == self._roots[1]
        if is_one_folder:  # then a map's name is an image's name with a suffix
            stems, suffix = set(images), self._suffix or ""
            marked = {s for s in images if any(s.removesuffix(t) in stems for t in _tails(s)[1:])}
            marked |= {stem for stem in images if suffix and stem.endswith(suffix)}
            images = [s for s in images if s not in marked]
            maps = sorted(marked)
        if not self._suffix and not set(images).isdisjoint(maps):
            return [[*images], [*maps]]
        own, found = _fits(images, maps)
        tails = [tail for tail in found if tail.endswith(self._suffix or "")]
        if self._suffix in tails:
            tails = [self._suffix]
        where = self._request.storage.uri(self._roots[1])
        if found and len(tails) != 1 and self._request.label != ():
            raise SourceError(
                f"the label maps in {where} end in {summarise(found)}; choose one with label="
            )
        if not tails:
            return [_unprefixed(images), _unprefixed(maps)] if not is_one_folder else [[], []]
        is_image = set(images).__contains__
        keys: list[Keys] = [
            [s.removesuffix(own) if is_image(s) else None for s in self._stems[0]],
            [s.removesuffix(tails[0]) if s.endswith(tails[0]) else None for s in self._stems[1]],
        ]
        if others := len(maps) - sum(key is not None for key in keys[1]):
            self._listings[1][f"label maps not ending in {tails[0]}"] = others
        return keys

    def _match(self, keys: Sequence[Keys]) -> tuple[list[int], list[int]]:
        """Returns the rows of the images that have a map, and the rows of their maps."""
        uri, excuse = self._request.storage.uri, self._request.on_unpaired

        def name(side: int, row: int) -> str:
            return uri(posixpath.join(self._roots[side], self._names[side][row]))

        rows: list[dict[str, int]] = [{}, {}]
        for side, own in enumerate(keys):
            for row, key in enumerate(own):
                if key is not None and (first := rows[side].setdefault(key, row)) != row:
                    twins = summarise([name(side, first), name(side, row)])
                    raise SourceError(f"{twins} have one stem, so they cannot be paired")
        shared = [key for key in rows[0] if key in rows[1]]
        for side, lacking in enumerate(("label map", "image")):
            alone = [name(side, row) for key, row in rows[side].items() if key not in rows[~side]]
            lack = f"no {lacking} in {uri(self._roots[~side])}"
            if refused := [n for n in alone if not (shared and excuse and excuse(n, lack))]:
                remedy = "exclude= leaves them out" if shared else "format= chooses another reading"
                raise SourceError(f"{lack} for {summarise(refused, 3)}; {remedy}")
        return [rows[0][key] for key in shared], [rows[1][key] for key in shared]


def is_like_maps_of(images: Sequence[str], maps: Sequence[str]) -> bool:
    """Whether most of these files are lossless, and called like one of the images."""
    some = [*maps[:_LOOKED_AT]]
    if not images or not some or any(name.lower().endswith((".jpg", ".jpeg")) for name in some):
        return False
    stems = [stem_of(name) for name in some]
    ways = {stem.removesuffix(tail): stem for stem in stems for tail in _tails(stem)}
    paired = {ways.get(stem_of(name)) for name in images} - {None}
    return 2 * len(paired) > len(some)


def _tails(stem: str) -> list[str]:
    """Returns the ends of a stem that could be a suffix, from the empty one to the longest."""
    return ["", *(stem[match.start() :] for match in [*_BREAK.finditer(stem)][::-1])]


def _fits(images: list[str], maps: list[str]) -> tuple[str, list[str]]:
    """Returns the shortest suffix of all images with which maps fit, and the maps' suffixes."""
    for own in _tails(images[0]) if images else ():
        if all(stem.endswith(own) for stem in images):
            keys = {stem.removesuffix(own) for stem in images}
            fitting = (
                next((tail for tail in _tails(stem) if stem.removesuffix(tail) in keys), None)
                for stem in maps[:: len(maps) // _LOOKED_AT | 1]
            )
            if found := sorted({tail for tail in fitting if tail is not None}):
                return own, found
    return "", []


def _unprefixed(stems: list[str]) -> Keys:
    """Returns keys without the prefixes of names such as img_007 and mask_007."""
    parts = [posixpath.split(stem) for stem in stems]
    prefixes = {re.split(r"\d", name)[0] for _, name in parts}
    prefix = prefixes.pop() if len(prefixes) == 1 else ""
    return [posixpath.join(folder, name.removeprefix(prefix)) for folder, name in parts]
