"""Copy a dataset into Arrow shards that load faster, with the same samples and pixels."""

import argparse
import logging
import math
import os
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from crc32c import crc32c
from tqdm import tqdm

import ingest
from actors import blocks
from actors.failures import BadSample
from actors.media.rewriting import rewrite
from ingest.runtime.spreading import on_ray
from ingest.sources.formats import packs
from jobs.encoded import bad_sample, probe, raise_failures
from jobs.options import add_data_arguments, all_splits, at_least, connect, open_data
from jobs.outputs import Output

EXAMPLE = "ingest pack data/imagenet data/imagenet-pack"
_SHARD_BYTES, _MOST_SAMPLES, _LEAST_SAMPLES, _LEAST_SHARDS = 64 << 20, 8192, 32, 16
_log = logging.getLogger("ingest")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", help="a new folder, or one whose packing is to go on")
    parser.add_argument("--split", help="only this one; default: each, into a subfolder")
    parser.add_argument("--columns", nargs="+", default=[], help="to keep besides image and label")
    parser.add_argument(
        "--max-side", type=at_least(1), metavar="N", help="shrink larger images, which is lossy"
    )
    add_data_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    root, splits = Output.at(options.output, outside=options.data), all_splits(options)
    sources = {split: open_data(options, split, columns=options.columns) for split in splits}
    is_nested = options.split is None and splits != [None]
    outputs = {split: root.below(split or "") if is_nested else root for split in splits}
    if is_nested:
        root.require_empty(*filter(None, splits))
    records = {s: _record(options, s, sources[s], outputs[s]) for s in splits}
    if not (jpegtran := shutil.which("jpegtran")):
        _log.warning("without jpegtran (libjpeg-turbo-progs), JPEGs are copied and not tiled")
    if options.max_side:
        _log.warning("--max-side is lossy: larger images get other pixels")
    with ExitStack() as claims:
        for split, output in outputs.items():
            claims.enter_context(output.claimed())
            output.write_json(packs.DESCRIPTION, records[split])
        connect(options.data)
        outputs[splits[0]].require_shared()
        written = sum(_Packer(sources[s], outputs[s], records[s]).run() for s in splits)
    shards = [shard for record in records.values() for shard in record["shards"]]
    return {
        "output": str(root),
        "samples": sum(map(len, sources.values())),
        "shards": len(shards),
        "written": written,
        "bytes": sum(shard["bytes"] for shard in shards),
        "splits": [split for split in splits if split],
        "tiled": bool(jpegtran),
        "lossless": not options.max_side,
    }


def describe(result: dict[str, Any]) -> str:
    kept = result["shards"] - result["written"]
    return (
        f"{result['samples']:,} samples in {result['shards']:,} shards of "
        f"{result['bytes'] / 1e6:,.1f} MB in all, {'lossless' if result['lossless'] else 'lossy'}, "
        f"in {result['output']}" + (f"; {kept:,} shards were there already" if kept else "")
    )


def _record(
    options: argparse.Namespace, split: str | None, source: ingest.Source, output: Output
) -> dict[str, Any]:
    identity, image_bytes = probe(source, options.data)
    settings = {
        "source": identity,
        "classes": source.classes,
        "columns": sorted(source.catalog.schema),
        "max_side": options.max_side,
    }
    if earlier := output.continued(packs.DESCRIPTION, packs.VERSION, settings):
        return earlier
    spread = max(_LEAST_SAMPLES, math.ceil(len(source) / _LEAST_SHARDS))
    return {
        "version": packs.VERSION,
        **settings,
        "split": split,
        # Compressed shards are shuffled in lanes, and a pack in full.
        "order": None if source.catalog.chunks or options.max_side else source.catalog.fingerprint,
        "shard_samples": min(math.ceil(_SHARD_BYTES / (image_bytes + 1)), _MOST_SAMPLES, spread),
    }


@dataclass(frozen=True)
class _Packer:
    source: ingest.Source
    output: Output
    record: dict[str, Any]

    def run(self) -> int:
        """Completes the record, and returns how many shards it had to write."""
        there, count = self.output.listing().files, len(self.source)
        numbers = range(math.ceil(count / self.record["shard_samples"]))
        todo = [(number, packs.shard_name(number) in there) for number in numbers]
        missing = sum(not is_there for _, is_there in todo)
        if not missing and packs.INDEX in there and "shards" in self.record:
            return 0
        done = on_ray(self._shard, todo, memory=6 * _SHARD_BYTES)
        tables, sizes = zip(
            *tqdm(done, "packing", len(todo), leave=False, unit="shard", disable=None), strict=True
        )
        index = packs.serialised(pa.concat_tables(tables))
        self.output.write(packs.INDEX, index)
        self.record["index_crc32c"] = crc32c(index)
        self.record["shards"] = [
            {"samples": len(table), "bytes": size}
            for table, size in zip(tables, sizes, strict=True)
        ]
        self.output.write_json(packs.DESCRIPTION, self.record)
        return missing

    def _shard(self, item: tuple[int, bool]) -> tuple[pa.Table, int]:
        (number, is_there), size = item, self.record["shard_samples"]
        name = packs.shard_name(number)
        if is_there:
            shard = pa.py_buffer(self.output.read(name))
        else:
            ids = np.arange(number * size, min((number + 1) * size, len(self.source)))
            self.output.write(name, shard := packs.serialised(self._table(ids)))
        try:
            # Through a copy, since a slice of the shard would be pickled with all of it.
            index = packs.serialised(packs.index_of(shard))
        except (pa.ArrowException, KeyError) as error:
            raise ingest.SourceError(f"{self.output.below(name)}: {error}; delete it") from None
        return pa.ipc.open_file(index).read_all(), shard.size

    def _table(self, ids: np.ndarray) -> pa.Table:
        block, jpegtran = self.source.catalog.read(ids), shutil.which("jpegtran")
        raise_failures(self.source, block)
        has_maps, rows = self.source.catalog.schema.has_label_maps, []
        for row, sample in enumerate(ids.tolist()):
            files = block["image"][row].as_py(), block["label"][row].as_py() if has_maps else None
            try:
                rows.append(rewrite(*files, jpegtran, self.record["max_side"]))
            except BadSample as failure:
                raise bad_sample(self.source, sample, blocks.describe(failure)) from None
        columns = {name: block[name] for name in self.record["columns"]}
        for name, files in zip(
            ["image", "label"][: 1 + has_maps], zip(*rows, strict=True), strict=False
        ):
            columns[name] = pa.array(files, pa.large_binary())
        # The last two parts tell files apart, and do not change when the dataset is moved.
        names = ("/".join(self.source.name(sample).split("/")[-2:]) for sample in ids)
        return pa.table(
            {**columns, packs.NAME: pa.array(map(os.fsencode, names), pa.large_binary())}
        )
