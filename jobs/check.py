"""Say how a dataset is read, decode every sample strictly, and report what is wrong with it."""

import argparse
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import ingest
from actors import blocks
from ingest.sources.scanning import scan
from ingest.sources.shipping import Shipment
from ingest.sources.splits import split_meant, summarise, twin_splits
from ingest.sources.wrappers.recoding import doubt_about
from ingest.terminal import printable
from ingest.transforms import PadToLargest
from jobs.contents import equal_sets
from jobs.findings import FINDINGS, examine
from jobs.options import (
    ANY_RECIPE,
    add_data_arguments,
    all_splits,
    any_recipe,
    connect,
    make_recipe,
    open_data,
    usual_size,
)
from jobs.outputs import Output

_Copies = list[tuple[str | None, str]]
"""Samples with equal pixels, each as its split and name."""

EXAMPLE = "ingest check data/imagenet --json > report.json"
_WORTH_A_CLUSTER = 2000
_SHOWN = 10
_MOST_WARNINGS = 10_000
_UNION = re.compile("train.?val.*|all|full", re.IGNORECASE)
_log = logging.getLogger("ingest")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", help="only this one; default: all")
    parser.add_argument(
        "--recipe", type=any_recipe, help=f"also put every sample through it: {ANY_RECIPE}"
    )
    add_data_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    bad: list[dict[str, Any]] = []
    opened: dict[str | None, ingest.Source] = {}
    splits: dict[str, Any] = {}
    with _warnings_kept() as warnings:
        for split in all_splits(options):

            def note(name: str, lack: str, split: str | None = split) -> bool:
                bad.append({"name": name, "reason": f"there is {lack}", "split": split})
                return True

            more = {} if options.exclude else {"_on_unpaired": note}
            source = opened[split] = open_data(options, split, **more)
            splits[split or ""] = {
                "format": source.format,
                "reason": source.reason,
                "samples": len(source),
                "ignored": source.ignored,
            }
    unpaired = [entry["name"] for entry in bad]
    if sum(map(len, opened.values())) > _WORTH_A_CLUSTER:  # a wrong reading is not worth the wait
        _log.info("%s", _printable(_heading(splits, unpaired, warnings)))
    sources: list[tuple[str | None, ingest.Source, pa.Table]] = []
    recipe = options.recipe and make_recipe(options.recipe, usual_size(options.recipe), source)
    pads = bool(recipe) and any(isinstance(step, PadToLargest) for step in recipe.steps)
    for split, source in opened.items():
        found = _scan(source, split, options.data, recipe)
        for sample in np.flatnonzero(found["reason"].is_valid()).tolist():
            reason = found["reason"][sample].as_py()
            bad.append({"name": source.name(sample), "reason": reason, "split": split})
        splits[split or ""]["classes"] = _class_counts(source, found)
        doubts = (
            d for d in _doubts(source, found, pads) if not any(d in said for said in warnings)
        )
        warnings += [f"{split}: {doubt}" if split else doubt for doubt in doubts]
        sources.append((split, source, found))
    everything = pa.concat_tables(found for _, _, found in sources)
    copies = [
        [(sources[number][0], sources[number][1].name(sample)) for number, sample in places]
        for places in equal_sets([blocks.whole(found["digest"]) for _, _, found in sources])
    ]
    classes = Counter[str]()
    for summary in splits.values():
        classes.update(summary["classes"])
    return {
        "location": str(Output.at(options.data)),
        "samples": len(everything),
        "warnings": warnings,
        "bad": bad,
        "unpaired": unpaired,
        **{f"{name}s": _counts(everything[name]) for name in ("format", "mode", "size", "result")},
        "classes": dict(classes),
        "flaws": _counts(pc.list_flatten(everything["flaws"])),
        "splits": splits,
        "duplicates": _duplicates(copies),
        "leaked": _leaked(copies, [split for split in opened if split]),
    }


def describe(result: dict[str, Any]) -> str:
    def counts(values: dict[str, int]) -> str:
        shown = ", ".join(f"{name}: {count:,}" for name, count in [*values.items()][:6])
        return shown + (f", and {len(values) - 6:,} others" if len(values) > 6 else "")

    lines = _heading(result["splits"], result["unpaired"], result["warnings"])
    for name, split in result["splits"].items():
        line, sizes = f"{name or 'all'}: {split['samples']:,} samples", split["classes"].values()
        line += f", {len(sizes):,} classes of {min(sizes):,} to {max(sizes):,}" if sizes else ""
        lines.append(line)
    lines += [f"{name}: {counts(result[name])}" for name in ("formats", "modes", "sizes")]
    lines += [f"{count:,} {flaw}" for flaw, count in result["flaws"].items()]
    lines += [f"the recipe gives {counts(result['results'])}"] * bool(result["results"])
    groups = result["duplicates"]
    across = sum(len(group["splits"]) > 1 for group in groups)
    lines.append(f"{len(groups):,} sets of duplicates, {across:,} of them across splits")
    lines += _some([" = ".join(group["names"][:3]) for group in groups])
    if leaked := result["leaked"]:
        lines.append(f"{len(leaked):,} samples repeat one of another split, which spoils scores")
        lines += _some([f"{entry['name']}: {entry['reason']}" for entry in leaked])
    lines.append(f"{len(result['bad']):,} bad samples")
    lines += _some([f"{entry['name']}: {entry['reason']}" for entry in result["bad"]])
    return _printable(lines)


def _heading(splits: dict[str, Any], unpaired: list[str], warnings: list[str]) -> list[str]:
    """How the dataset was read and why, what was left out, and what is in doubt."""
    readings = {name: f"as {s['format']}, because {s['reason']}" for name, s in splits.items()}
    if len(distinct := {*readings.values()}) == 1:
        lines = [f"read {distinct.pop()}"]
    else:
        lines = [f"read {name} {reading}" for name, reading in readings.items()]
    left_out = [
        f"left out{name and ' of '}{name}: " + ", ".join(f"{n:,} {why}" for why, n in found.items())
        for name, split in splits.items()
        if (found := split["ignored"])
    ]
    left_out += [f"left out: {len(unpaired):,} without a partner"] * bool(unpaired)
    doubts = [f"{len(warnings):,} warnings", *_some(warnings)] if warnings else []
    return [*lines, *(left_out or ["left out nothing"]), *doubts]


def _some(lines: list[str]) -> list[str]:
    more = [f"  and {len(lines) - _SHOWN:,} more; --json lists all"] * (len(lines) > _SHOWN)
    return [f"  {line}" for line in lines[:_SHOWN]] + more


def _printable(lines: list[str]) -> str:
    return "\n".join(map(printable, lines))


@contextmanager
def _warnings_kept() -> Iterator[list[str]]:
    """They belong below the reading, so they are printed at once only if opening fails."""
    kept, before, warnings = BufferingHandler(_MOST_WARNINGS), _log.handlers, list[str]()
    _log.handlers = [kept]
    try:
        yield warnings
    except ingest.IngestError:
        for handler in before:
            for record in kept.buffer:
                handler.handle(record)
        raise
    finally:
        _log.handlers = before
    warnings += dict.fromkeys(r.getMessage() for r in kept.buffer if r.levelno >= logging.WARNING)


def _scan(
    source: ingest.Source, split: str | None, location: str, recipe: ingest.Recipe | None
) -> pa.Table:
    if not len(source):
        return FINDINGS.empty_table()
    classes = len(source.classes or ())
    bound = recipe and recipe.bind(source.catalog.schema, classes)
    if is_large := len(source) > _WORTH_A_CLUSTER or source.catalog.schema.lead.is_large:
        connect(location)
    ask = partial(examine, source.catalog.schema, classes, Shipment(bound))
    return scan(source.catalog, printable(f"checking {split or ''}".strip()), ask, large=is_large)


def _doubts(source: ingest.Source, found: pa.Table, pads: bool) -> Iterator[str]:
    """What only all samples together show."""
    if len(results := _counts(found["result"])) > 1 and not pads:
        yield (
            f"the recipe gives {summarise(results, 3)}, which do not stack into a batch; "
            "make them alike, or pass ragged= to the loader"
        )
    if source.catalog.schema.has_label_maps:
        values, classes = {*_counts(pc.list_flatten(found["labels"]))}, len(source.classes or ())
        if doubt := doubt_about([], values, classes):
            yield doubt
        elif classes and (unnamed := {v for v in values if not 0 <= v < classes} - {255}):
            yield f"label maps hold {summarise([*map(str, unnamed)])}, beyond the {classes} classes"


def _counts(column: pa.ChunkedArray) -> dict[Any, int]:
    """The commonest first."""
    values, counts = pc.value_counts(column.drop_null()).flatten()
    return dict(
        Counter(dict(zip(values.to_pylist(), counts.to_pylist(), strict=True))).most_common()
    )


def _class_counts(source: ingest.Source, found: pa.Table) -> dict[str, int]:
    """Of good samples. With label maps, in how many each class occurs."""
    counts, names = Counter(_counts(pc.list_flatten(found["labels"]))), source.classes or []
    result = Counter[str]()
    for label in sorted({*counts, *range(len(names))}):
        name = names[label] if 0 <= label < len(names) else "unlabelled" if label < 0 else label
        result[str(name)] += counts[label]
    return dict(result)


def _duplicates(copies: list[_Copies]) -> list[dict[str, Any]]:
    """Those across splits first."""
    groups = [
        {"names": [name for _, name in group], "splits": [*dict.fromkeys(s for s, _ in group)]}
        for group in copies
    ]
    return sorted(groups, key=lambda group: -len(group["splits"]))


def _leaked(copies: list[_Copies], splits: list[str]) -> list[dict[str, Any]]:
    """Samples that repeat one of an earlier split, in the order train, any others, val, test."""
    meanings = {split: split_meant(split) for split in splits} | twin_splits(splits)
    if "train" in meanings.values():  # a split such as trainval is meant to repeat others
        splits = [split for split in splits if not _UNION.fullmatch(split)]
    order = sorted(splits, key=lambda split: ["train", None, "val", "test"].index(meanings[split]))
    leaked = []
    for group in copies:
        ranked = sorted(
            (order.index(split), split, name) for split, name in group if split in order
        )
        for rank, split, name in ranked:
            first_rank, first_split, first_name = ranked[0]
            if rank > first_rank:
                reason = f"it has the same pixels as {first_name} in {first_split}"
                leaked.append({"name": name, "reason": reason, "split": split})
    return leaked
