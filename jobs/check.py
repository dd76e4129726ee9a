"""Decode every sample strictly, and report bad files, sizes, classes and duplicates."""

import argparse
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

import ingest
from actors import blocks
from actors.failures import BadSample
from actors.media.label_maps import decode_label_map
from actors.media.strict import decode_strictly
from ingest.sources.scanning import scan
from jobs.options import add_data_arguments, all_splits, connect, open_data

EXAMPLE = "ingest check data/imagenet --json > report.json"
_FINDINGS = pa.schema(
    [
        ("reason", pa.string()),
        ("format", pa.string()),
        ("mode", pa.string()),
        ("size", pa.string()),
        ("digest", pa.binary()),
        ("labels", pa.list_(pa.int64())),
    ]
)
_WORTH_A_CLUSTER = 2000
_SHOWN = 10
_MAP_NAME = blocks.NOTES + "label"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", help="only this one; default: all")
    add_data_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    bad: list[dict[str, Any]] = []
    unpaired: list[str] = []
    splits: dict[str, Any] = {}
    sources: list[tuple[str | None, ingest.Source, pa.Table]] = []
    for split in all_splits(options):

        def note(name: str, lack: str, split: str | None = split) -> bool:
            bad.append({"name": name, "reason": f"there is {lack}", "split": split})
            unpaired.append(name)
            return True

        source = open_data(options, split, **({} if options.exclude else {"_on_unpaired": note}))
        found = _scan(source, split, options.data)
        for sample in np.flatnonzero(found["reason"].is_valid()).tolist():
            reason = found["reason"][sample].as_py()
            bad.append({"name": source.name(sample), "reason": reason, "split": split})
        classes = _class_counts(source, found)
        splits[split or ""] = {
            "samples": len(source),
            "classes": classes,
            "ignored": source.ignored,
        }
        sources.append((split, source, found))
    everything = pa.concat_tables(found for _, _, found in sources)
    classes = Counter[str]()
    for summary in splits.values():
        classes.update(summary["classes"])
    return {
        "samples": len(everything),
        "bad": bad,
        "unpaired": unpaired,
        **{f"{name}s": _counts(everything[name]) for name in ("format", "mode", "size")},
        "classes": dict(classes),
        "splits": splits,
        "duplicates": _duplicates(sources),
    }


def describe(result: dict[str, Any]) -> str:
    def counts(values: dict[str, int]) -> str:
        shown = ", ".join(f"{name}: {count:,}" for name, count in [*values.items()][:6])
        return shown + (f", and {len(values) - 6:,} others" if len(values) > 6 else "")

    def some(lines: list[str]) -> list[str]:
        more = [f"  and {len(lines) - _SHOWN:,} more; --json lists all"] * (len(lines) > _SHOWN)
        return [f"  {line}" for line in lines[:_SHOWN]] + more

    lines = [f"{name}: {counts(result[name])}" for name in ("formats", "modes", "sizes")]
    for name, split in result["splits"].items():
        line, sizes = f"{name or 'all'}: {split['samples']:,} samples", split["classes"].values()
        line += f", {len(sizes):,} classes of {min(sizes):,} to {max(sizes):,}" if sizes else ""
        lines.append(line + (f"; ignored {counts(split['ignored'])}" if split["ignored"] else ""))
    groups = result["duplicates"]
    across = sum(len(group["splits"]) > 1 for group in groups)
    lines.append(f"{len(groups):,} sets of duplicates, {across:,} of them across splits")
    lines += some([" = ".join(group["names"][:3]) for group in groups])
    lines.append(f"{len(result['bad']):,} bad samples")
    lines += some([f"{entry['name']}: {entry['reason']}" for entry in result["bad"]])
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def _scan(source: ingest.Source, split: str | None, location: str) -> pa.Table:
    if not len(source):
        return _FINDINGS.empty_table()
    if is_large := len(source) > _WORTH_A_CLUSTER or source.catalog.schema.lead.is_large:
        connect(location)
    return scan(source.catalog, f"checking {split or ''}".strip(), _examine, large=is_large)


def _examine(block: pa.Table) -> pa.Table:
    return pa.Table.from_pylist([*_findings(block)], _FINDINGS)


def _findings(block: pa.Table) -> Iterator[dict[str, Any]]:
    names = [name for name in ("image", "label", _MAP_NAME) if name in block.column_names]
    columns = {name: blocks.values_of(blocks.whole(block[name])) for name in names}
    for row, failure in enumerate(block[blocks.FAILURE].to_pylist()):
        try:
            found = failure or _sample({name: values[row] for name, values in columns.items()})
        except BadSample as error:
            found = blocks.describe(error)
        yield found


def _sample(values: dict[str, Any]) -> dict[str, Any]:
    image, label = values["image"], values.get("label")
    if isinstance(image, bytes):
        pixels, format, mode = decode_strictly(bytearray(image))
        sides = pixels.shape[1::-1]
    elif not np.isfinite(image).all():
        raise BadSample("it holds NaN or infinite values")
    else:
        pixels, format, mode, sides = image, "array", str(image.dtype), image.shape
    if isinstance(label, bytes):
        label = _label_map(
            bytearray(label), f"its label map {values.get(_MAP_NAME, '')}".strip(), sides
        )
    digest = xxhash.xxh3_128(str(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    has_classes = label is not None and np.asarray(label).dtype.kind in "iu"
    return {
        "format": format,
        "mode": mode,
        "size": "x".join(map(str, sides)),
        "digest": digest.digest(),
        "labels": np.unique(np.asarray(label)) if has_classes else [],
    }


def _label_map(data: bytearray, name: str, sides: tuple[int, ...]) -> np.ndarray:
    try:
        labels = decode_label_map(data, exif=True)
        decode_strictly(data)
    except BadSample as failure:
        raise BadSample(f"{name}: {failure}") from None
    if labels.shape[::-1] != sides:
        raise BadSample(
            f"it is {sides[0]}×{sides[1]} pixels, but {name} is {labels.shape[1]}×{len(labels)}"
        )
    return labels


def _counts(column: pa.ChunkedArray) -> dict[Any, int]:
    """The commonest first."""
    return dict(Counter(column.drop_null().to_pylist()).most_common())


def _class_counts(source: ingest.Source, found: pa.Table) -> dict[str, int]:
    """Of good samples. With label maps, in how many each class occurs."""
    counts, names = (
        Counter(blocks.whole(found["labels"]).flatten().to_pylist()),
        source.classes or [],
    )
    result = Counter[str]()
    for label in sorted({*counts, *range(len(names))}):
        name = names[label] if 0 <= label < len(names) else "unlabelled" if label < 0 else label
        result[str(name)] += counts[label]
    return dict(result)


def _duplicates(sources: list[tuple[str | None, ingest.Source, pa.Table]]) -> list[dict[str, Any]]:
    """Sets of samples with the same pixels, those across splits first."""
    seen: dict[bytes, list[tuple[int, int]]] = {}
    for number, (_, _, found) in enumerate(sources):
        for sample, digest in enumerate(found["digest"].to_pylist()):
            if digest:
                seen.setdefault(digest, []).append((number, sample))
    groups = [
        {
            "names": [sources[number][1].name(sample) for number, sample in places],
            "splits": [*dict.fromkeys(sources[number][0] for number, _ in places)],
        }
        for places in seen.values()
        if len(places) > 1
    ]
    return sorted(groups, key=lambda group: -len(group["splits"]))
