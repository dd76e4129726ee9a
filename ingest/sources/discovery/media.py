"""Whether the samples of a folder are its images or its videos."""

from contextlib import suppress
from dataclasses import replace

from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.shard_lists import visible
from ingest.sources.discovery.walk import IMAGES_AMONG_VIDEOS, is_image_name, is_video_name

HANDFUL = 8


def videos_without_images(location: Location) -> int:
    """Counts the videos in the first folders, if no images lie there but a few for a README."""
    with suppress(SourceError):  # opening will say why
        count = 0
        for folder in location.tree():
            own = _videos_in(folder)
            if len(folder.images) > (HANDFUL if folder is location and not own else 0):
                return 0
            count += own
        return count
    return 0


def as_videos(location: Location) -> Location:
    return Location(replace(location.request, media="videos"), location.path)


def refuse_both(location: Location, catalog: Catalog) -> None:
    """Refuses folders of both images and videos. A few videos among many images pass."""
    if catalog.holds_videos:
        beside = sum(map(is_image_name, visible(location.files)))
        are_both = catalog.ignored.get(IMAGES_AMONG_VIDEOS, 0) > beside
    elif are_both := catalog.ignored.get("not an image", 0) >= len(catalog):
        folders = [*location.tree()]
        are_both = sum(map(_videos_in, folders)) >= max(1, sum(len(f.images) for f in folders))
    if are_both:
        raise SourceError(
            f"{location.where} holds both videos and images. Choose its samples with "
            "media='videos' or media='images'"
        )


def _videos_in(folder: Location) -> int:
    return sum(map(is_video_name, visible(folder.files)))
