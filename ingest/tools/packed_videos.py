"""The videos of a pack: as they are, or re-encoded."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import pyarrow as pa

import ingest
from actors import blocks
from actors.blocks.failures import BadSample
from actors.codecs.video import Clip
from actors.codecs.video.transcode import reencoded
from actors.kinds import Settings, Video
from actors.kinds.video import VIDEO
from ingest.sources.formats import packs
from ingest.tools.spot_check import bad_sample

PSNR = "__psnr"


def video_columns(source: ingest.Source, block: pa.Table, record: dict[str, Any]) -> dict[str, Any]:
    """Returns a shard's column of videos, and what it keeps about each."""
    if not record["reencoded"]:
        segments = blocks.whole(block[blocks.NOTES + VIDEO]).field("segment")
        return {VIDEO: block[VIDEO]} | ({} if segments.null_count else {packs.SEGMENT: segments})
    cell_of = blocks.cells_of(block, VIDEO)
    files = []
    qualities = []
    for row, sample in enumerate(block["index"].to_pylist()):
        try:
            video, canvas = Video().open(cell_of(row), Settings())
            assert isinstance(video, Clip) and canvas.timeline
            file, quality = reencoded(video, canvas.timeline.frames, record["max_side"])
        except BadSample as failure:
            raise bad_sample(source, sample, blocks.describe(failure)) from None
        files.append(file)
        qualities.append(quality)
    return {VIDEO: blocks.column_of(files, pa.large_binary()), PSNR: qualities}


def quality_of(index: pa.Table) -> dict[str, Any]:
    """Sums up the PSNR of one split's videos, for its record."""
    values = index[PSNR].to_pylist()
    return {"mean": fmean(values), "least": min(values), "worst": values.index(min(values))}


def overall_quality(splits: Sequence[tuple[ingest.Source, dict[str, Any]]]) -> dict[str, Any]:
    """Sums up the splits' qualities, and names the worst video."""
    total = sum(len(source) * quality["mean"] for source, quality in splits)
    mean = total / sum(len(source) for source, _ in splits)
    source, lowest = min(splits, key=lambda split: split[1]["least"])
    return {"mean": mean, "least": lowest["least"], "worst": source.name(lowest["worst"])}
