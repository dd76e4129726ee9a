"""Makes a loader's samples one by one, and draws each with its labels."""

import posixpath
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import ingest
from actors.kinds import Media, Settings, Video
from actors.kinds.video import FRAMES, VIDEO
from ingest.errors import error_for
from ingest.order import hashing
from ingest.pipeline.block import Block
from ingest.pipeline.pipeline import Pipeline
from ingest.pipeline.tickets import TicketWriter, in_buckets
from ingest.sources.labels.columns import CAPTION
from ingest.tools.preview import objects, sheets

_MOST_SAMPLES, _FRAMES_SHOWN = 1024, 4


class ContactSheet(NamedTuple):
    content: bytes
    ids: list[int]
    errors: list[ingest.SampleError]


def contact_sheet(
    loader: ingest.Loader, *, ids: Sequence[int] | None = None, title: str = "", format: str = "PNG"
) -> ContactSheet:
    """Draws the samples of a loader's next batch, before they are normalised. It does not move.

    Args:
        loader: It gives the source, the recipe and the position.
        ids: Samples to draw instead, as they are augmented in the loader's epoch.
        title: The text above the pictures.
        format: "PNG" or "JPEG".

    Raises:
        ConfigError: There is no sample to draw, or there are more than 1,024.
    """
    source, recipe, cursor = loader.stepper.source, loader.stepper.recipe, loader.stepper.cursor
    place, batcher = cursor.upcoming(), cursor.batcher
    if ids is None:
        chosen, keys = batcher.samples([place])
    else:
        clips = recipe.settings.clips  # each is a row of its own
        chosen = (np.array(ids, np.int64)[:, None] * clips + np.arange(clips)).ravel()
        keys = hashing.augmentation_keys(batcher.stream.seed, place.epoch, chosen)
    if not len(chosen):
        raise ingest.ConfigError(f"rank {batcher.rank} has no sample in step {place.step}")
    if len(chosen) > _MOST_SAMPLES:
        raise ingest.ConfigError(
            f"a sheet holds {_MOST_SAMPLES} samples, not {len(chosen)}; choose one rank with rank="
        )
    pipeline = Pipeline.of(source.catalog, recipe)
    tiles = []
    errors = []
    ticket = TicketWriter(source.catalog, recipe.partners)(chosen, keys)
    if ids is None:
        ticket = in_buckets([batcher.bucket(place)], [len(chosen)], ticket)
    for row, sample in enumerate(chosen.tolist()):
        block = pipeline.run(ticket.slice(row, 1))
        if block.failures:
            error = error_for(block.failures[0], source.name(sample))
            if not isinstance(error, ingest.SampleError):
                raise error
            errors.append(error)
        tile = _tile(source, recipe.settings, block)
        texts = block.columns.get(CAPTION)
        has_text = isinstance(texts, list) and isinstance(texts[0], str) and not block.failures
        tiles.append(tile._replace(caption=texts[0]) if has_text else tile)  # type: ignore[index]
    shown = (chosen // recipe.settings.clips).tolist()
    return ContactSheet(sheets.compose(title, tiles, format), shown, errors)


def _tile(source: ingest.Source, settings: Settings, block: Block) -> sheets.Tile:
    sample = int(block.ids[0])
    title = str(sample // settings.clips)
    name = posixpath.basename(source.name(sample))
    if block.failures:
        return sheets.Tile([], [f"{title}: bad sample", name])
    values: dict[str, Any] = {key: column[0] for key, column in block.columns.items()}  # type: ignore[index]
    if np.ndim(label := values.get("label", ())) == 0:
        is_class = source.classes and isinstance(label, np.integer) and label >= 0
        title += f": {source.classes[label] if source.classes and is_class else label}"
    if source.schema.has_objects:
        return sheets.Tile([objects.drawn(values, source.classes)], [title, name])
    if isinstance(source.schema.lead, Video):
        numbers = values[FRAMES]
        spread = np.unique(np.linspace(0, len(numbers) - 1, _FRAMES_SHOWN).round().astype(int))
        panels = [sheets.pictures(values[VIDEO][at], False)[0] for at in spread]
        shown = ", ".join(map(str, numbers[spread]))
        return sheets.Tile(panels, [title, f"{name}, frames {shown}"])
    image = values["image"]
    labels = values["label"] if source.schema.followers else None
    if image.ndim == 4:
        return sheets.Tile(sheets.slices(image, labels), [title, name])
    views = (values[key] for key, kind in block.kinds.items() if isinstance(kind, Media))
    panels = [panel for view in views for panel in sheets.pictures(view, settings.as_stored)]
    if labels is not None:
        panels.append(sheets.overlaid(panels[0], labels, settings.label_fill))
    return sheets.Tile(panels, [title, name])
