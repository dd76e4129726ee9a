"""A row for each of the clips that evaluation takes of a video. Row n is of video n // clips."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from actors import blocks, kinds
from actors.kinds.schema import Schema
from actors.kinds.video import CLIP, NOTES, VIDEO
from ingest import arguments
from ingest.errors import ConfigError
from ingest.sources.catalog import Catalog, Load, load_now
from ingest.sources.wrappers.selection import Selection


class ClipRows(Selection):
    def __init__(self, videos: Catalog, clips: int) -> None:
        if CLIP in videos.schema:
            raise ConfigError(f"batches use the name {CLIP!r}; leave it out of columns=")
        super().__init__(videos, np.arange(len(videos)).repeat(clips))
        self._clips = clips

    @cached_property
    def schema(self) -> Schema:
        return Schema({**self._parent.schema, CLIP: kinds.Numbers()})

    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        return super().locate(ids, load).append_column(CLIP, [ids % self._clips])


def of_sample(encoded: pa.Table, clips: int) -> pa.Table:
    """Turns an encoded sample into the row of its first clip, or of the one that `clip` names."""
    if clips == 1:
        return encoded
    columns = {name: encoded[name] for name in encoded.column_names}
    clip = arguments.choice(CLIP, encoded[CLIP][0].as_py() if CLIP in columns else 0, range(clips))
    notes = encoded[name][0].as_py() if (name := blocks.NOTES + VIDEO) in columns else {}
    index = encoded["index"].to_numpy() * clips + clip
    own = {"index": index, CLIP: [clip], name: pa.array([{**notes, CLIP: clip}], NOTES)}
    return pa.table(columns | own)
