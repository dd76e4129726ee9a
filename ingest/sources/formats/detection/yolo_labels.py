"""YOLO's label files: where an image's lies, and what its lines mean."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial

import numpy as np

from ingest.errors import SourceError
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.walk import ending_of, is_hidden, spread, stem_of, tree_of
from ingest.sources.formats.detection.objects import ImageObjects, Object
from ingest.sources.request import Request
from ingest.storage.documents import mark_used, read_text

LINE = re.compile(rb"(?m)(^|\r)[^\w\n\r]*\d+(\.0*)?([ \t]+-?\.?\d[\d.e-]*){4,}[ \t]*(\r|$)")
_NO_LABELS = re.compile(
    r"(classes|labels|readme.*|licen[sc]e|notes|train|val|valid|test|trainval)\.txt", re.IGNORECASE
)
_MOST_SHARE = 2
"""A coordinate above this counts in pixels, and not in shares of the image."""
_POSES = "If they are poses, give kpt_shape in data.yaml"
_LOOKED_AT = 64


class LabelFiles:
    """Finds label files, in a folder `labels` that mirrors `images`, or else beside the images.

    Each folder is listed once.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self._listing, self._files_for = cache(self._list), cache(self._find)

    def of(self, image: str) -> str | None:
        folder, name = posixpath.split(image)
        return self._files_for(folder).get(stem_of(name))

    def all_for(self, folder: str) -> list[str]:
        """Returns the label files at any depth that should belong to images in this folder."""
        home = next(self._folders_for(folder))
        names = filter(_may_be_labels, tree_of(self._request.storage, home).others)
        return [f"{home}/{name}" for name in names]

    def _list(self, path: str) -> tuple[dict[str, str], list[str]]:
        """Returns its folders by their names, also in lower case, and its text files."""
        with suppress(SourceError):
            folder = Location(self._request, path or "/")
            folders = {spelt(name): name for spelt in (str.lower, str) for name in folder.folders}
            return folders, [name for name in folder.files if ending_of(name) == ".txt"]
        return {}, []

    def _folders_for(self, images: str) -> Iterator[str]:
        names = images.split("/")
        for at in reversed(range(len(names))):
            if names[at].lower() in ("images", "jpegimages"):
                path = "/".join(names[:at])
                for name in ("labels", *names[at + 1 :]):
                    folders = self._listing(path)[0]
                    if not (found := folders.get(name) or folders.get(name.lower())):
                        break
                    path += f"/{found}"
                else:
                    yield path
        yield images

    def _find(self, images: str) -> dict[str, str]:
        for folder in self._folders_for(images):
            if any(map(_may_be_labels, names := self._listing(folder)[1])):
                return {stem_of(name): f"{folder}/{name}" for name in names}
        return {}


def _may_be_labels(path: str) -> bool:
    name = posixpath.basename(path)
    return ending_of(name) == ".txt" and not (is_hidden(name) or _NO_LABELS.fullmatch(name))


def read(
    request: Request, paths: Sequence[str | None], classes: int, pose: tuple[int, int]
) -> tuple[list[ImageObjects], dict[str, int]]:
    """Returns each file's objects, and counts of what was left out. `pose` is `kpt_shape`."""
    mark_used(filter(None, paths))
    if not (pose[0] or request.masks):
        _refuse_poses(request, spread([*filter(None, paths)], _LOOKED_AT))
    repeated: list[str] = []

    def objects(path: str | None) -> ImageObjects:
        found: dict[tuple[float, ...], Object] = {}
        for place, numbers in _rows(request, path) if path else ():
            if numbers in found:  # Ultralytics drops them too
                repeated.append(place)
            try:
                found[numbers] = _object(request, numbers, classes, pose)
            except ValueError as error:
                raise SourceError(f"{place}: {error}") from None
        return ImageObjects([*found.values()])

    by_image = request.storage.map(objects, paths)
    return by_image, {"repeated lines": len(repeated)} if repeated else {}


def _rows(request: Request, path: str) -> Iterator[tuple[str, tuple[float, ...]]]:
    where = request.storage.uri(path)
    text = read_text(request.storage, path, request.encoding)
    for number, line in enumerate(text.rstrip("\x1a").splitlines(), 1):
        if words := line.partition("#")[0].split():
            try:
                yield f"{where}, line {number}", (*map(float, words),)
            except ValueError:
                raise SourceError(
                    f"{where}, line {number}: {line.strip()!r:.60} is not a class id and "
                    "coordinates, with decimal points and spaces between them"
                ) from None


def _object(
    request: Request, numbers: tuple[float, ...], classes: int, pose: tuple[int, int]
) -> Object:
    (label, *rest), (count, each) = numbers, pose
    if not (label.is_integer() and 0 <= label < classes):
        raise ValueError(f"the class {label:g} is not one of 0 to {classes - 1}")
    if len(rest) == 5 + count * each:
        if not request.allow_incomplete:
            raise ValueError(
                f"its last number, {rest[-1]:g}, could be a confidence, a track or an angle. "
                "Remove it, or pass allow_incomplete=True to leave it out"
            )
        rest.pop()
    is_box = len(rest) == 4 + count * each
    if not is_box and (count or len(rest) < 6 or len(rest) % 2):
        wanted = f"a box and {count} keypoints" if count else f"a box or a polygon. {_POSES}"
        raise ValueError(f"{len(rest)} numbers after the class are not {wanted}")
    if not all(abs(share) < _MOST_SHARE for share in (rest[:4] if is_box else rest)):
        hint = "" if is_box else f". {_POSES}"
        raise ValueError(f"coordinates must be shares of the image's sides, from 0 to 1{hint}")
    if not is_box:
        corners = min(rest[::2]), min(rest[1::2]), max(rest[::2]), max(rest[1::2])
        return Object(int(label), corners, [rest] if request.masks else None)
    x, y, width, height, *points = rest
    if each == 2:  # a point is then visible unless it lies at the origin
        pairs = zip(points[::2], points[1::2], strict=True)
        points = [number for pair in pairs for number in (*pair, 2 if any(pair) else 0)]
    corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return Object(int(label), corners, points=points if request.keypoints else ())


def _refuse_poses(request: Request, paths: Sequence[str]) -> None:
    """Refuses lines of one length that all look like a box with points inside it."""
    by_file = request.storage.map(lambda path: [*_rows(request, path)][:_LOOKED_AT], paths)
    rows = [row for some in by_file for row in some]
    if len({len(numbers) for _, numbers in rows}) != 1 or len(rows[0][1]) < 7:
        return
    if any(map(partial(_are_poses, np.array([numbers[1:] for _, numbers in rows])), (2, 3))):
        raise SourceError(
            f"{rows[0][0]}: its lines could be polygons, or boxes with keypoints. {_POSES}; "
            "for polygons, pass masks=True"
        )


def _are_poses(rows: np.ndarray, each: int) -> bool:
    if (rows.shape[1] - 4) % each:
        return False
    points = rows[:, 4:].reshape(len(rows), -1, each)
    places, centres, sizes = points[..., :2], rows[:, None, :2], rows[:, None, 2:4]
    is_inside = (abs(places - centres) <= 0.51 * sizes).all(2) | ~places.any(2)
    # Two corners of a small rotated box lie inside the box that the other two would be, too.
    is_spread = rows.shape[1] != 8 or (np.ptp(places, axis=1) > sizes[:, 0] / 3).any(1).all()
    has_flags = np.isin(points[..., 2:], (0, 1, 2)).all()
    return bool(is_inside.mean() > 0.9 and is_spread and has_flags)
