"""Checks each split of a dataset, and joins the findings into one report."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import ingest
from actors import blocks
from actors.kinds import Settings, Video
from ingest.order.buckets import BucketShape, checked_shapes
from ingest.runtime.shipment import Shipment
from ingest.sources.image_sizes import image_sizes
from ingest.sources.open import arguments_of, chosen_splits, open_source
from ingest.sources.scan import scan
from ingest.sources.split_names import split_meant, summarise, twin_splits
from ingest.sources.wrappers.palette import doubt_about
from ingest.storage.documents import recording
from ingest.terminal import printable
from ingest.tools.checker.buckets import fill_of
from ingest.tools.checker.contents import equal_sets
from ingest.tools.checker.findings import FINDINGS, examine, examine_videos
from ingest.tools.checker.unused import unused_files
from ingest.tools.checker.videos import Stretches
from ingest.tools.connection import WORTH_A_CLUSTER, connect_for_tasks
from ingest.tools.outputs import Output
from ingest.transforms import FitBucket, PadToLargest

_Copies = list[tuple[str | None, str]]
"""Samples with equal pixels, each as its split and name."""

_MOST_WARNINGS = 10_000
_UNION = re.compile("train.?val.*|all|full", re.IGNORECASE)
_log = logging.getLogger("ingest")


def check(
    location: str,
    *,
    split: str | None = None,
    recipe: ingest.Recipe | None = None,
    buckets: Sequence[BucketShape] | None = None,
    on_opened: Callable[[dict[str, Any], list[str], list[str]], object] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Decodes every sample strictly, and returns the report that `ingest check --json` prints.

    Args:
        location: The dataset.
        split: The only split to check. The default is all of them.
        recipe: If given, every sample is also put through it.
        buckets: If given, each split's `buckets` say how its samples fill these shapes.
        on_opened: Before a long check, it gets the report's `splits`, `unpaired` and `warnings`.
        **options: They go to `ingest.open`.

    Raises:
        SourceError: The dataset cannot be opened.
    """
    shapes = checked_shapes(buckets)
    with _warnings_kept() as warnings:
        opened, bad, documents = _open_splits(location, split, options)
    splits = {name or "": _summary(source) for name, source in opened.items()}
    unpaired = [entry["name"] for entry in bad]
    unused = {}
    # The files of one split say nothing about those of the others.
    if split is None and all(s.schema.lead.name in ("image", "video") for s in opened.values()):
        unused = unused_files(location, opened.values(), documents, options.get("filesystem"))
    if on_opened and sum(map(len, opened.values())) > WORTH_A_CLUSTER:
        on_opened(splits, unpaired, warnings)
    fits, pads = _has_step(recipe, FitBucket), _has_step(recipe, FitBucket | PadToLargest)
    findings = {}
    for name, source in opened.items():
        found = findings[name] = _scan(source, name, location, recipe, shapes if fits else ())
        if shapes and len(source) and source.schema.lead.dimensions == 2:
            opening = Settings(exif=recipe.exif if recipe else True)
            splits[name or ""]["buckets"] = fill_of(shapes, image_sizes(source.catalog, opening))
        splits[name or ""]["classes"] = _class_counts(source, found)
        bad += _bad_samples(source, found, name, reported={*unpaired})
        doubts = [d for d in _doubts(source, found, pads) if not any(d in w for w in warnings)]
        warnings += [f"{name}: {doubt}" if name else doubt for doubt in doubts]
    everything, copies = pa.concat_tables(findings.values()), _copies(opened, findings)
    classes = Counter[str]()
    for summary in splits.values():
        classes.update(summary["classes"])
    return {
        "location": str(Output.at(location)),
        "samples": len(everything),
        "warnings": warnings,
        "bad": bad,
        "unpaired": unpaired,
        "unused": unused,
        **{f"{name}s": _counts(everything[name]) for name in ("format", "mode", "size", "result")},
        "classes": dict(classes),
        "flaws": _counts(pc.list_flatten(everything["flaws"])),
        "splits": splits,
        "duplicates": _duplicates(copies),
        "leaked": _leaked(copies, [split for split in opened if split]),
    }


def _open_splits(
    location: str, only: str | None, options: dict[str, Any]
) -> tuple[dict[str | None, ingest.Source], list[dict[str, Any]], set[str]]:
    """Returns each split's source, the files that lack a partner, and the documents read."""
    opened, unpaired, documents = {}, [], set[str]()

    def note(split: str | None, name: str, lack: str) -> bool:
        unpaired.append({"name": name, "reason": f"there is {lack}", "split": split})
        return True

    for split in chosen_splits(location, only, **options):
        asked = arguments_of(location, split=split, **options)
        with recording() as read:
            on_unpaired = None if asked.exclude else partial(note, split)
            opened[split] = open_source(asked, on_unpaired=on_unpaired)
        documents |= read
    return opened, unpaired, documents


def _summary(source: ingest.Source) -> dict[str, Any]:
    return {
        "format": source.format,
        "reason": source.reason,
        "samples": len(source),
        "ignored": source.ignored,
    }


def _has_step(recipe: ingest.Recipe | None, kind: Any) -> bool:
    return recipe is not None and any(isinstance(step, kind) for step in recipe.steps)


def _bad_samples(
    source: ingest.Source, found: pa.Table, split: str | None, reported: set[str]
) -> Iterator[dict[str, Any]]:
    for sample in np.flatnonzero(found["reason"].is_valid()).tolist():
        if (name := source.name(sample)) not in reported:
            yield {"name": name, "reason": found["reason"][sample].as_py(), "split": split}


def _copies(
    opened: dict[str | None, ingest.Source], findings: dict[str | None, pa.Table]
) -> list[_Copies]:
    splits = [*opened]
    sets = equal_sets([blocks.whole(findings[split]["digest"]) for split in splits])
    return [
        [(splits[number], opened[splits[number]].name(sample)) for number, sample in places]
        for places in sets
    ]


@contextmanager
def _warnings_kept() -> Iterator[list[str]]:
    """Holds warnings back for the report. They are printed at once only if opening fails."""
    kept = BufferingHandler(_MOST_WARNINGS)
    before = _log.handlers
    warnings = list[str]()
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
    source: ingest.Source,
    split: str | None,
    location: str,
    recipe: ingest.Recipe | None,
    shapes: Sequence[BucketShape],
) -> pa.Table:
    if not len(source):
        return FINDINGS.empty_table()
    classes = len(source.classes or ())
    bound = recipe and recipe.bind(source.schema, classes, buckets=shapes)
    if is_large := len(source) > WORTH_A_CLUSTER or source.schema.lead.is_large:
        connect_for_tasks(location)
    catalog = source.catalog
    ask = partial(examine, source.schema, classes, Shipment(bound))
    if isinstance(source.schema.lead, Video):
        catalog = Stretches(catalog)
        ask = partial(examine_videos, catalog, classes, Shipment(bound))
    return scan(catalog, printable(f"checking {split or ''}".strip()), ask, large=is_large)


def _doubts(source: ingest.Source, found: pa.Table, pads: bool) -> Iterator[str]:
    """Returns what only all samples together show."""
    if len(results := _counts(found["result"])) > 1 and not pads:
        yield (
            f"the recipe gives {summarise(results, 3)}, which do not stack into a batch; "
            "make them alike, or pass ragged= to the loader"
        )
    if source.schema.has_label_maps:
        values = {*_counts(pc.list_flatten(found["labels"]))}
        classes = len(source.classes or ())
        if doubt := doubt_about([], values, classes):
            yield doubt
        elif classes and (unnamed := {v for v in values if not 0 <= v < classes} - {255}):
            yield f"label maps hold {summarise([*map(str, unnamed)])}, beyond the {classes} classes"


def _counts(column: pa.ChunkedArray) -> dict[Any, int]:
    values, counts = pc.value_counts(column.drop_null()).flatten()
    return dict(
        Counter(dict(zip(values.to_pylist(), counts.to_pylist(), strict=True))).most_common()
    )


def _class_counts(source: ingest.Source, found: pa.Table) -> dict[str, int]:
    """Counts the good samples of each class. A label map counts for each class that it holds."""
    counts = Counter(_counts(pc.list_flatten(found["labels"])))
    names = source.classes or []
    result = Counter[str]()
    for label in sorted({*counts, *range(len(names))}):
        name = names[label] if 0 <= label < len(names) else "unlabelled" if label < 0 else label
        result[str(name)] += counts[label]
    return dict(result)


def _duplicates(copies: list[_Copies]) -> list[dict[str, Any]]:
    groups = [
        {"names": [name for _, name in group], "splits": [*dict.fromkeys(s for s, _ in group)]}
        for group in copies
    ]
    return sorted(groups, key=lambda group: -len(group["splits"]))


def _leaked(copies: list[_Copies], splits: list[str]) -> list[dict[str, Any]]:
    """Returns the samples that repeat one of an earlier split: train, others, val, test."""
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
