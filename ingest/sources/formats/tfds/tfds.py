"""A prepared TensorFlow Datasets folder, read without TensorFlow."""

import json
import posixpath
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks
from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.discovery.shard_lists import splits_named, within_dataset
from ingest.sources.formats.tfds.arrayrecord import index_arrayrecords
from ingest.sources.formats.tfds.slices import parse_slices
from ingest.sources.formats.tfds.tfrecord import Description, index_tfrecords, open_examples
from ingest.sources.request import Request
from ingest.sources.wrappers.selection import Selection
from ingest.storage import Storage
from ingest.storage.documents import described_by, read_json, read_text

INFO, _FEATURES = "dataset_info.json", "features.json"
_CONTAINERS = {"tfrecord": index_tfrecords, "array_record": index_arrayrecords}
_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_MOST_UNNAMED_CLASSES = 1 << 21
_MOST_NAME_LENGTH = 1024
_VERSION = re.compile(r"\d+\.\d+\.\d+")


def _recognise(location: Location) -> Iterator[Reading]:
    if location.given and location.name == INFO:
        location = location.above
    versions = [name for name in location.folders if _VERSION.fullmatch(name)]
    if versions and INFO not in location.files:
        location = location.below(max(versions, key=lambda name: [*map(int, name.split("."))]))
    if INFO not in location.files or "state.json" in location.files:  # that is Hugging Face's
        return
    shards = [name for name in location.files if re.search(r"\.(tfrecord|array_record)", name)]
    if shards or _FEATURES in location.files:
        opener = partial(open_tfds, location.request, location.path)
        splits = partial(splits_named, shards)
        yield Reading("tfds", Evidence.DESCRIPTION, f"it has TFDS's {INFO}", opener, splits)


FORMAT = Format(("tfds",), _recognise)


def open_tfds(request: Request, folder: str) -> Catalog:
    storage, path = request.storage, posixpath.join(folder, INFO)
    info = read_json(storage, path)
    with described_by(storage.uri(path), "a TFDS description"):
        container = info.get("fileFormat") or "tfrecord"
        if container not in _CONTAINERS:
            raise SourceError(f"{storage.uri(path)}: the format {container!r} cannot be read")
        lengths = {s["name"]: [int(n) for n in s.get("shardLengths", ())] for s in info["splits"]}
        names = {split["name"]: _shard_names(info, split, container) for split in info["splits"]}
        supervised = _supervised_keys(info.get("supervisedKeys", {}))
    pieces = parse_slices(request.split, lengths, storage.uri(folder))
    # Only the shards that the slices touch need exist.
    shards = list(dict.fromkeys((split, shard) for split, shard, _ in pieces))
    files = storage.files(posixpath.join(folder, names[split][shard]) for split, shard in shards)
    indexed = _CONTAINERS[container](request, files)
    for (split, shard), file, count in zip(shards, files, indexed.records.counts, strict=True):
        if count != lengths[split][shard]:
            raise SourceError(
                f"{storage.uri(file.path)} ends at byte {file.size:,} after {count:,} records, "
                f"but {INFO} gives it {lengths[split][shard]:,}"
            )
    catalog = open_examples(request, indexed, _describe(storage, folder, supervised))
    starts = dict(zip(shards, np.cumsum([0, *indexed.records.counts]).tolist(), strict=False))
    ids = np.concatenate(
        [starts[split, shard] + np.arange(rows.start, rows.stop) for split, shard, rows in pieces]
    )
    return catalog if np.array_equal(ids, np.arange(len(catalog))) else Selection(catalog, ids)


def _shard_names(info: dict[str, Any], split: dict[str, Any], container: str) -> list[str]:
    count = len(split.get("shardLengths", ()))
    digits = max(5, len(str(count)))
    names = []
    for number in range(count):
        name = split.get("filepathTemplate") or _USUAL_TEMPLATE
        for key, value in {
            "SHARD_X_OF_Y": "{SHARD_INDEX}-of-{NUM_SHARDS}",
            "SHARD_INDEX": f"{number:0{digits}}",
            "NUM_SHARDS": f"{count:0{digits}}",
            "DATASET": info["name"],
            "SPLIT": split["name"],
            "FILEFORMAT": container,
        }.items():
            name = name.replace(f"{{{key}}}", value[:_MOST_NAME_LENGTH])
            if len(name) > _MOST_NAME_LENGTH:
                raise ValueError(f"a shard's name is over the limit of {_MOST_NAME_LENGTH} letters")
        names.append(within_dataset(name))
    return names


def _supervised_keys(keys: dict[str, Any]) -> list[list[str]]:
    """Returns the image's key and the label's, each in a list that may be empty."""
    items = [item.get("featureKey") for item in keys.get("tuple", {}).get("items", ())]
    pair = [*items, None, None][:2] if items else [keys.get("input"), keys.get("output")]
    return [[str(key)] if key else [] for key in pair]


def _describe(storage: Storage, folder: str, supervised: list[list[str]]) -> Description:
    present = storage.list(folder).files
    types = {}
    classes: dict[str, list[str]] = {}
    path = posixpath.join(folder, _FEATURES)
    document = read_json(storage, path) if _FEATURES in present else {}
    with described_by(storage.uri(path), "a TFDS description"):
        for key, feature, in_sequence in _leaves("", document, False):
            described = feature.get("classLabel", feature)
            count = int(described.get("numClasses") or described.get("num_classes") or 0)
            if in_sequence and count:
                types[key] = blocks.ARRAYS
            elif "text" in feature and not in_sequence:
                types[key] = pa.large_string()
            elif 0 < count <= _MOST_UNNAMED_CLASSES - sum(map(len, classes.values())):
                classes[key] = [str(number) for number in range(count)]
    # The oldest folders have these files, but no description of the features.
    for name in present:
        key = name.removesuffix(".labels.txt")
        key = next((known for known in classes if known.replace("/", "-") == key), key)
        if name.endswith(".labels.txt") and key not in types:
            lines = read_text(storage, posixpath.join(folder, name)).split("\n")
            classes[key] = [line.strip() for line in lines if line.strip()]
    return Description(supervised[0], supervised[1], types, classes)


def _leaves(key: str, feature: Any, in_sequence: bool) -> Iterator[tuple[str, Any, bool]]:
    if "content" in feature:  # the older form
        content = feature["content"]
        content = json.loads(content) if isinstance(content, str) else content
        if feature.get("type", "").endswith("FeaturesDict"):
            content = {"featuresDict": content if "features" in content else {"features": content}}
        feature = {"sequence": content} if "feature" in content else content
    if "featuresDict" in feature:
        for name, inner in feature["featuresDict"].get("features", {}).items():
            yield from _leaves(f"{key}/{name}" if key else name, inner, in_sequence)
    elif "sequence" in feature:
        yield from _leaves(key, feature["sequence"]["feature"], True)
    else:
        yield key, feature, in_sequence
