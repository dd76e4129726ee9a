"""Writes a dataset as a pack, shard by shard, and continues an unfinished one."""

import logging
import math
import os
import re
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
from crc32c import crc32c
from tqdm import tqdm

import ingest
from actors import blocks
from actors.blocks.failures import BadSample
from actors.codecs.transcode import rewrite
from actors.kinds import Image, LabelMap, Settings
from actors.process import memory
from ingest.runtime.parallel import map_on_workers
from ingest.sources.formats import packs
from ingest.sources.open import chosen_splits
from ingest.sources.scan import read_in_pieces
from ingest.sources.video.videos import Videos
from ingest.storage.cache import key_of
from ingest.tools.connection import connect_for_tasks
from ingest.tools.outputs import Output
from ingest.tools.packed_videos import overall_quality, quality_of, video_columns
from ingest.tools.spot_check import bad_sample, probe, raise_failures

_SHARD_BYTES, _MOST_SAMPLES, _LEAST_SAMPLES, _LEAST_SHARDS = 64 << 20, 8192, 32, 16
_AFRESH, _OWN_FILE = "afresh", re.compile(rf"shard-\d+\.arrow|{packs.INDEX}")
_log = logging.getLogger("ingest")


def pack(
    location: str,
    destination: str,
    *,
    split: str | None = None,
    max_side: int | None = None,
    reencode: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Copies a dataset into Arrow shards, and returns what `ingest pack --json` prints.

    Args:
        location: The dataset.
        destination: A new folder, or one whose packing is to go on.
        split: The only split to pack. By default each goes into a subfolder.
        max_side: Larger images are shrunk to this, which is lossy. Videos need `reencode` for it.
        reencode: Whether to re-encode videos so that clips decode faster, which is lossy. The
            result's `psnr` then has the `mean` and the `least` in dB, and the `worst` video.
        overwrite: Whether files that ingest did not write may be replaced.
        **options: They go to `ingest.open`.

    Raises:
        ConfigError: The destination holds something else, or the data cannot be packed.
        SampleError: A sample is bad.
    """
    root = Output.apart_from(destination, location, overwrite, **options)
    splits = chosen_splits(location, split, **options)
    sources = {split: ingest.open(location, split=split, **options) for split in splits}
    if any(source.schema.has_objects for source in sources.values()):
        raise ingest.ConfigError(f"{location} has boxes, which a pack cannot hold")
    sources = {s: _to_read(source, location, max_side, reencode) for s, source in sources.items()}
    has_videos = any(source.catalog.holds_videos for source in sources.values())
    outputs = _outputs(location, root, splits, is_nested=split is None and splits != [None])
    earlier = [output.record(packs.DESCRIPTION, packs.VERSION) for output in outputs.values()]
    is_unfinished = any(record and "shards" not in record for record in earlier)
    records = {
        s: _record(location, max_side, reencode, s, sources[s], outputs[s], is_unfinished)
        for s in splits
    }
    if not (jpegtran := shutil.which("jpegtran")) and not has_videos:
        _log.warning("without jpegtran (libjpeg-turbo-progs), JPEGs are copied and not tiled")
    if max_side and not has_videos:
        _log.warning("max_side= is lossy: larger images get other pixels")
    with ExitStack() as claims:
        for split, output in outputs.items():
            claims.enter_context(output.claimed())
            if records[split].pop(_AFRESH, False):
                _clear(output, math.ceil(len(sources[split]) / records[split]["shard_samples"]))
            output.write_json(packs.DESCRIPTION, records[split])
        connect_for_tasks(location)
        outputs[splits[0]].require_shared()
        written = sum(_Packer(sources[s], outputs[s], records[s]).run() for s in splits)
    shards = [shard for record in records.values() for shard in record["shards"]]
    result: dict[str, Any] = {
        "output": str(root),
        "samples": sum(map(len, sources.values())),
        "shards": len(shards),
        "written": written,
        "bytes": sum(shard["bytes"] for shard in shards),
        "splits": [split for split in splits if split],
        "tiled": bool(jpegtran) and not has_videos,
        "lossless": not (max_side or reencode),
    }
    if reencode:
        result["psnr"] = overall_quality([(sources[s], records[s]["psnr"]) for s in splits])
    return result


def _outputs(
    location: str, root: Output, splits: list[str | None], is_nested: bool
) -> dict[str | None, Output]:
    """Returns each split's folder, or refuses a destination that cannot hold the pack."""
    outputs = {split: root.below(split or "") if is_nested else root for split in splits}
    for output in outputs.values():
        output.require_outside(location)
        if Output.at(location).lies_within(output) and not os.path.isdir(location):
            raise ingest.ConfigError(f"{output} holds the data, which is only read; choose another")
    if is_nested:
        if strange := [split for split in splits if split and ("/" in split or split[0] == ".")]:
            raise ingest.ConfigError(
                f"the split {strange[0]!r} cannot be a folder's name; pack it alone with split="
            )
        if packs.DESCRIPTION in root.listing().files:
            raise ingest.ConfigError(f"{root} is a pack without splits; choose another output")
        root.require_empty(*filter(None, splits))
    return outputs


def _to_read(
    source: ingest.Source, location: str, max_side: int | None, reencode: bool
) -> ingest.Source:
    """Returns the source as packing reads it, or refuses options that do not fit it."""
    if not isinstance(source.catalog, Videos):
        if reencode:
            raise ingest.ConfigError(f"reencode=True is for videos, and {location} holds none")
        return source
    if max_side and not reencode:
        raise ingest.ConfigError("videos can only be shrunk with reencode=True, which is lossy")
    return source if reencode else ingest.Source(source.catalog.with_whole_files())


def _clear(output: Output, shards: int) -> None:
    """Removes an earlier pack's files, and any others that one of so many shards would replace."""
    is_a_pack = "shard_samples" in (output.record(packs.DESCRIPTION, packs.VERSION) or {})
    coming = {packs.INDEX, *map(packs.shard_name, range(shards))}
    for name in filter(_OWN_FILE.fullmatch, output.listing().files):
        if is_a_pack or name in coming:
            output.remove(name)


def _record(
    location: str,
    max_side: int | None,
    reencode: bool,
    split: str | None,
    source: ingest.Source,
    output: Output,
    is_unfinished: bool,
) -> dict[str, Any]:
    """Returns the pack's record.

    An unfinished pack of changed data at the same location starts afresh.
    """
    identity, image_bytes = probe(source, location, takes_videos=True)
    settings = {
        "source": identity,
        "classes": source.classes,
        "columns": sorted(source.schema),
        "max_side": max_side,
    }
    if has_videos := source.catalog.holds_videos:
        settings |= {"media": "videos", "reencoded": reencode}
    origin = key_of(str(Output.at(location)))
    earlier = output.record(packs.DESCRIPTION, packs.VERSION)
    afresh = (
        is_unfinished
        and earlier
        and earlier.get("origin") == origin
        and earlier["source"] != identity
    )
    if not afresh and (earlier := output.continued(packs.DESCRIPTION, packs.VERSION, settings)):
        # With overwrite=True, a finished pack is made again instead of being compared and refused.
        is_in_doubt = "shards" in earlier and not _is_complete(output, earlier, source)
        if not (output.overwrite and is_in_doubt):
            return earlier
    spread = max(1 if has_videos else _LEAST_SAMPLES, math.ceil(len(source) / _LEAST_SHARDS))
    differs = source.catalog.chunks or max_side or reencode or source.catalog.segments is not None
    return {
        "version": packs.VERSION,
        **settings,
        "split": split,
        "origin": origin,
        _AFRESH: True,
        # Compressed shards are shuffled in lanes, and a pack in full.
        "order": None if differs else source.catalog.fingerprint,
        "shard_samples": min(math.ceil(_SHARD_BYTES / (image_bytes + 1)), _MOST_SAMPLES, spread),
    }


def _is_complete(output: Output, record: dict[str, Any], source: ingest.Source) -> bool:
    """Whether the pack was finished from these very files, and its own still have their sizes."""
    if "shards" not in record or record.get("files") != source.catalog.version():
        return False
    names = [*map(packs.shard_name, range(len(record["shards"])))]
    if not output.listing().files.keys() >= {packs.INDEX, *names}:
        return False
    files = output.storage.files(map(output.path, names))
    return [file.size for file in files] == [shard["bytes"] for shard in record["shards"]]


@dataclass(frozen=True)
class _Packer:
    source: ingest.Source
    output: Output
    record: dict[str, Any]

    def run(self) -> int:
        """Completes the record, and returns how many shards it had to write."""
        if _is_complete(self.output, self.record, self.source):
            return 0
        there, count = self.output.listing().files, len(self.source)
        numbers = range(math.ceil(count / self.record["shard_samples"]))
        todo = [(number, packs.shard_name(number) in there) for number in numbers]
        is_finished = "shards" in self.record
        files = self.source.catalog.version()
        is_known = self.record.get("files") == files and not is_finished
        if not (is_finished or any(there for _, there in todo)):
            self.record["files"] = files  # all shards will come from these
            self.output.write_json(packs.DESCRIPTION, self.record)
        elif not (is_known or is_finished):
            self.record.pop("files", None)
            self.output.write_json(packs.DESCRIPTION, self.record)
        done = map_on_workers(
            partial(self._shard, is_known),
            todo,
            memory=6 * _SHARD_BYTES,
            name=lambda item: packs.shard_name(item[0]),
            killed=self._blame,
        )
        tables, sizes, written = zip(
            *tqdm(done, "packing", len(todo), leave=False, unit="shard", disable=None), strict=True
        )
        index = packs.serialised(whole := pa.concat_tables(tables))
        if self.record.get("reencoded"):
            self.record["psnr"] = quality_of(whole)
        self.output.write(packs.INDEX, index)
        self.record["files"], self.record["index_crc32c"] = files, crc32c(index)
        self.record["shards"] = [
            {"samples": len(table), "bytes": size}
            for table, size in zip(tables, sizes, strict=True)
        ]
        self.output.write_json(packs.DESCRIPTION, self.record)
        return sum(written)

    def _ids(self, number: int) -> np.ndarray:
        size = self.record["shard_samples"]
        return np.arange(number * size, min((number + 1) * size, len(self.source)))

    def _blame(self, item: tuple[int, bool], failure: blocks.Failure) -> NoReturn:
        """Raises the error of the one sample that keeps this shard from being made, if any."""

        def rewritten(sample: int) -> int:
            return len(self._table(self.source.catalog.read([sample])))

        sum(map_on_workers(rewritten, self._ids(item[0]).tolist(), name=self.source.name))
        raise ingest.ClusterError(f"{packs.shard_name(item[0])}: {failure['reason']}")

    def _shard(self, is_known: bool, item: tuple[int, bool]) -> tuple[pa.Table, int, bool]:
        with memory.Piece(1):  # a large sample keeps its turn until it is written
            return self._complete(*item, is_known)

    def _complete(self, number: int, is_kept: bool, is_known: bool) -> tuple[pa.Table, int, bool]:
        """Writes a shard.

        One that exists is compared with the source, unless its files are known to be the same.
        """
        name, ids = packs.shard_name(number), self._ids(number)
        try:
            shard = pa.py_buffer(self.output.read(name)) if is_kept else None
            if not (is_kept and is_known):
                table = pa.concat_tables(read_in_pieces(self.source.catalog, ids, self._table))
                is_kept = is_kept and self._is_current(
                    name, pa.ipc.open_file(shard).read_all(), table
                )
                if not is_kept:
                    self.output.write(name, shard := packs.serialised(table))
            # Through a copy, since a slice of the shard would be pickled with all of it.
            index = packs.serialised(packs.index_of(shard))
        except (pa.ArrowException, KeyError) as error:
            raise ingest.SourceError(f"{self.output.below(name)}: {error}; delete it") from None
        return pa.ipc.open_file(index).read_all(), shard.size, not is_kept  # type: ignore[union-attr]

    def _is_current(self, name: str, packed: pa.Table, table: pa.Table) -> bool:
        """Whether a shard equals the source.

        A finished pack may be in use, so it is never changed.
        """
        # Columns are also compared as bytes, since NaN does not equal itself.
        stale = [
            column
            for column in self.record["columns"]
            if not packed[column].equals(table[column])
            and packs.serialised(packed.select([column]))
            != packs.serialised(table.select([column]))
        ]
        if stale and "shards" in self.record:
            self.output.require_overwrite(
                f"is out of date: {stale[0]!r} has changed since {name} was written"
            )
        return not stale

    def _table(self, block: pa.Table) -> pa.Table:
        raise_failures(self.source, block)
        columns = {name: block[name] for name in self.record["columns"]}
        if self.source.catalog.holds_videos:
            columns |= video_columns(self.source, block, self.record)
        else:
            columns |= self._pictures(block)
        # The last two parts tell files apart, and do not change when the dataset is moved.
        ids = block["index"].to_pylist()
        names = ("/".join(self.source.name(sample).split("/")[-2:]) for sample in ids)
        return pa.table(
            {**columns, packs.NAME: pa.array(map(os.fsencode, names), pa.large_binary())}
        )

    def _pictures(self, block: pa.Table) -> dict[str, pa.Array]:
        """Returns the block's images and any label maps, as the pack holds them."""
        ids = block["index"].to_numpy()
        jpegtran = shutil.which("jpegtran")
        has_maps, rows = self.source.schema.has_label_maps, []
        images = blocks.BytesReader(blocks.whole(block["image"]))
        for row, sample in enumerate(ids.tolist()):
            label_map = block["label"][row].as_py() if has_maps else None
            files = images.span(row, row + 1).data, label_map
            try:
                if has_maps and self.record["max_side"]:  # turning it upright would hide a doubt
                    canvas = Image().open(blocks.Cell(files[0]), Settings())[1]
                    LabelMap().open(blocks.Cell(memoryview(label_map or b"")), canvas, Settings())
                rows.append(rewrite(*files, jpegtran, self.record["max_side"]))
            except BadSample as failure:
                raise bad_sample(self.source, sample, blocks.describe(failure)) from None
        names = ["image", "label"] if has_maps else ["image"]
        made = zip(names, zip(*rows, strict=True), strict=False)
        return {name: blocks.column_of(files, pa.large_binary()) for name, files in made}
