"""What torch's and Hugging Face's datasets tell without being iterated. Neither is imported."""

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ingest.sources.readers import items


class Files(NamedTuple):
    paths: list[str]
    labels: list[int]
    classes: list[str]


def is_exactly(value: Any, module: str, name: str) -> bool:
    """Whether the object is of this very class. A subclass may behave differently."""
    return type(value) is getattr(sys.modules.get(module), name, None)


def is_hugging_face(dataset: Any) -> bool:
    return is_exactly(dataset, "datasets", "Dataset")


def without_subsets(dataset: Any) -> tuple[Any, np.ndarray | None]:
    """Returns the dataset within torch's `Subset`s, and which of its ids they keep."""
    ids = None
    while is_exactly(dataset, "torch.utils.data", "Subset"):
        kept = np.asarray(dataset.indices, np.int64) % max(1, len(dataset.dataset))
        dataset = dataset.dataset
        ids = kept if ids is None else kept[ids]
    return dataset, ids


def files_of(dataset: Any) -> Files | None:
    """Lists the files of an `ImageFolder` that reads them in the usual way."""
    if not is_exactly(dataset, "torchvision.datasets", "ImageFolder"):
        return None
    folder = sys.modules["torchvision.datasets.folder"]
    if dataset.loader not in (folder.default_loader, folder.pil_loader) or dataset.target_transform:
        return None
    here = os.getcwd()
    paths, labels = zip(*dataset.samples, strict=True)
    if not all(type(label) is int and 0 <= label < len(dataset.classes) for label in labels):
        return None
    return Files([os.path.join(here, path) for path in paths], [*labels], [*dataset.classes])


def image_columns(dataset: Any) -> list[str]:
    return [n for n, kind in dataset.features.items() if is_exactly(kind, "datasets", "Image")]


def undecoded(dataset: Any) -> Any:
    """Makes a Hugging Face dataset give its images as files, since we decode them faster."""
    if not is_plain_table(dataset):
        return dataset
    dataset = dataset.with_format(None, columns=dataset.format["columns"])
    for name in image_columns(dataset):
        if dataset.features[name].mode in (None, "RGB"):
            dataset = dataset.cast_column(name, type(dataset.features[name])(decode=False))
    return dataset


def class_names(dataset: Any, labels: Sequence[str]) -> list[str] | None:
    dataset, _ = without_subsets(dataset)
    if is_hugging_face(dataset):
        feature = dataset.features.get(labels[0]) if len(labels) == 1 else None
        names = getattr(getattr(feature, "feature", feature), "names", None)
    else:
        is_relabelled = getattr(dataset, "target_transform", None)
        names = None if is_relabelled else getattr(dataset, "classes", None)
    is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return list(names) if names and is_list else None


def label_columns(dataset: Any, labels: Sequence[str]) -> dict[str, pa.Array] | None:
    """Returns all labels, where getting them decodes no image."""
    dataset, ids = without_subsets(dataset)
    try:
        if is_plain_table(dataset):
            table = dataset.with_format("arrow", columns=labels)[:]
            found = {name: table[name].combine_chunks() for name in labels}
        elif isinstance(dataset, list | tuple):
            rows = [items.as_fields(item) for item in dataset]
            found = {name: pa.array([_plain(row.get(name)) for row in rows]) for name in labels}
        elif _lists_its_targets(dataset):
            found = {labels[0]: pa.array(np.asarray(dataset.targets))}
        else:
            return None
    except pa.ArrowException:  # of mixed types: reading will name the odd ones
        return None
    if any(pa.types.is_struct(column.type) for column in found.values()):
        return None
    return found if ids is None else {name: column.take(ids) for name, column in found.items()}


def is_plain_table(dataset: Any) -> bool:
    return is_hugging_face(dataset) and dataset.format["type"] != "custom"


def _lists_its_targets(dataset: Any) -> bool:
    """Whether `targets` are the items' labels, which in a user's own class they need not be."""
    is_theirs = type(dataset).__module__.startswith("torchvision.datasets.")
    return is_theirs and hasattr(dataset, "targets") and not dataset.target_transform


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
