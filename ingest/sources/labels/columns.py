"""Chooses the image, the label and the other columns of a format that has named fields."""

import logging
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ingest.errors import ConfigError, SourceError
from ingest.sources.request import Request
from ingest.sources.split_names import summarise

IMAGE_NAMES = (
    *("image", "img", "jpg", "jpeg", "png", "x", "image/encoded", "image_raw", "bytes"),
    *("path", "image_path", "file_path", "filepath", "file_name", "filename", "file"),
)
LABEL_NAMES = (
    *("label", "labels", "cls", "class", "class_name", "category", "target", "y"),
    *("fine_label", "image/class/label", "annotation", "label_map", "label_path", "mask_path"),
    *("mask", "segmentation", "segmentation_mask", "seg.png", "mask.png", "label.png"),
)
VIDEO_NAMES = "video", "mp4", "video_path", "video_file", "video_bytes"
CAPTION = "caption"
CAPTION_NAMES = CAPTION, "captions", "txt", "text"
_RESERVED = ("image", "label", "index", "mask")
_log = logging.getLogger("ingest")


class ChosenColumns(NamedTuple):
    image: str | None
    labels: tuple[str, ...]
    columns: dict[str, str]
    """A map from the key in a batch, as the user spelt it, to the field."""


def match(wanted: Iterable[str], names: Collection[str]) -> str | None:
    """Returns the first that is there, in any letter case and with spaces for underscores."""
    alike = {plain(name): name for name in reversed([*names])}
    for name in wanted:
        if (found := name if name in names else alike.get(plain(name))) is not None:
            return found
    return None


def plain(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def choose(
    request: Request,
    where: str,
    names: Collection[str],
    pictures: Sequence[str],
    usual: tuple[Sequence[str], Sequence[str]] = ((), ()),
) -> ChosenColumns:
    """Chooses the fields to read.

    `pictures` are the fields that could be the image. `usual` is the data's own choice of image and
    label.
    """

    def find(option: str, name: str) -> str:
        if (found := name if name in names else match([name], names)) is None:
            raise ConfigError(
                f"{where} has no column {name!r} for {option}=; it has {summarise(names, 20)}"
            )
        return found

    columns = {name: find("columns", name) for name in request.columns}
    labels = tuple(find("label", name) for name in request.label or ())
    if request.image is not None:
        image: str | None = find("image", request.image)
    else:
        free = [name for name in pictures if name not in labels]
        image = match([*usual[0], *IMAGE_NAMES], free) or _only_picture(where, free, columns)
    if request.label is None:
        rest = [name for name in names if name != image]
        found = match([*usual[1], *LABEL_NAMES], rest)
        labels = () if found is None else (found,)
        if not labels and (unused := set(rest) - {*columns.values()}):
            _log.info("%s: no labels; label= can choose among %s", where, summarise(unused))
    if labels == (columns.get("label"),):
        del columns["label"]
    for name in columns:
        if name in _RESERVED or name.startswith("__"):
            raise ConfigError(f"columns= cannot pass {name!r} on, since batches use that name")
    return ChosenColumns(image, labels, columns)


def are_videos(
    request: Request, where: str, pictures: Collection[str], videos: Collection[str]
) -> bool:
    """Whether the samples are videos, given the fields that hold pictures and videos."""
    if request.media:
        return request.media == "videos"
    if request.image:
        return bool(match([request.image], videos))
    videos = [name for name in videos if not match([name], request.columns)]
    pictures = [name for name in pictures if not match([name], request.columns)]
    if videos and pictures:
        raise SourceError(
            f"{where} holds both videos ({summarise(videos)}) and images ({summarise(pictures)}). "
            "Choose its samples with media='videos' or media='images'"
        )
    return bool(videos)


def caption_among(request: Request, texts: Collection[str], chosen: ChosenColumns) -> str | None:
    """Returns the field of captions among those that hold text, unless it has another use."""
    if request.caption is False or CAPTION in chosen.columns:
        return None
    if isinstance(request.caption, str):
        return match([request.caption], texts)
    used = {chosen.image, *chosen.labels, *chosen.columns.values()}
    # Beside a label, "text" is as often the words in the picture.
    names = CAPTION_NAMES[:-1] if chosen.labels and not request.caption else CAPTION_NAMES
    return match(names, [name for name in texts if name not in used])


def no_image(where: str, names: Collection[str]) -> str:
    return f"{where} has no column of images among {summarise(names, 20)}; name it with image="


def _only_picture(where: str, pictures: Sequence[str], columns: dict[str, str]) -> str | None:
    found = [n for n in pictures if n not in columns.values() and not match(LABEL_NAMES, [n])]
    if len(found) > 1:
        raise SourceError(f"{where}: the image could be {summarise(found)}; choose with image=")
    return found[0] if found else None
