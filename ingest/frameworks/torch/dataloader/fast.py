"""Recognises the datasets whose transforms we have, and decodes their batches with a recipe.

A sample that might come out differently than from the dataset is left to the dataset.
"""

import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch.utils import data
from torch.utils.data import default_collate

from actors import blocks, kinds
from actors.codecs.jpeg import read_jpeg_header
from actors.deferred import usage
from actors.kinds.schema import IMAGE, Schema
from actors.process import memory
from actors.user_code.seeds import seeded
from ingest.frameworks.torch.arrays import HostLibrary
from ingest.frameworks.torch.dataloader import tracing
from ingest.frameworks.torch.dataloader.tracing import Obstacle
from ingest.pipeline.block import Rows
from ingest.pipeline.bound import BoundRecipe
from ingest.pipeline.collate import RawBatch
from ingest.pipeline.pipeline import Pipeline
from ingest.pipeline.placement import choose_for
from ingest.pool import Pool
from ingest.recipes import Recipe
from ingest.runtime.capacity import NO_CLUSTER
from ingest.sources.readers import known_datasets
from ingest.transforms.foreign import translate

Collate = Callable[[Any], Any]
_OTHER_FORMATS = "PNG", "WEBP", "BMP"
_PNG_DEPTH_AT = 24
_LARGEST_FILE = 16 << 20
_XMP_TURNS = re.compile(rb'tiff:Orientation(="|>)[2-8]')
_library = HostLibrary()


class Collated(NamedTuple):
    batch: Any


def recognise(
    dataset: Any, collate: Collate, is_batched: bool, pool: Pool | None = None
) -> "FastPath":
    """Returns the dataset's fast path, or raises an `Obstacle` if it must run as written."""
    if not is_batched:
        raise Obstacle("batch_size is None")
    subsets = []
    while type(dataset) is data.Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    if known_datasets.is_hugging_face(dataset):
        return _HuggingFace(dataset, subsets, collate, pool)
    if known_datasets.is_exactly(dataset, "torchvision.datasets", "ImageFolder"):
        return _ImageFolder(dataset, subsets, collate, pool)
    raise Obstacle(f"{type(dataset).__name__} is no plain ImageFolder or Hugging Face Dataset")


def needs_fast_path(pool: Pool | None) -> bool:
    return pool is not None and (pool.backend not in ("auto", "cpu") or pool.device == "cuda")


class FastPath(ABC):
    applies_exif = False
    takes_grey = True
    """Whether the dataset converts every image to RGB."""

    def __init__(
        self, dataset: Any, subsets: list[Any], collate: Collate, pool: Pool | None
    ) -> None:
        self._dataset, self._subsets, self._collate, self._pool = dataset, subsets, collate, pool
        self._inspect()
        self._translated = ""
        self._translate()

    @abstractmethod
    def _inspect(self) -> None:
        """Raises an `Obstacle` unless the dataset only decodes and transforms."""

    @abstractmethod
    def _transform(self) -> Any: ...

    @abstractmethod
    def _read(self, ids: list[int]) -> tuple[list[bytes | str], Any]:
        """Returns each image's bytes or its path, and whatever else the items hold."""

    @abstractmethod
    def _item(self, image: torch.Tensor, others: Any, row: int) -> Any: ...

    @abstractmethod
    def _batch(self, images: Any, others: Any) -> Any:
        """Returns what `default_collate` would make of the items."""

    def fetch(self, indices: list[Any], keys: list[int]) -> Collated | list[Any] | None:
        """Decodes what it can of a batch.

        Returns: The collated batch; or the items, with None for each that is left to the dataset;
        or None if all are left to it.
        """
        try:
            self._translate()
            ids = [index.__index__() for index in indices]
            for subset in self._subsets:
                ids = [subset.indices[i].__index__() for i in ids]
            files, others = self._read(ids)
        except Exception:  # the dataset raises its own error, or knows what such an index means
            return None
        runs = [run for rows in self._pieces(files) for run in self._decode(rows, keys)]
        usage.note_decoded(sum(len(rows) for rows, _ in runs))
        if self._collate is default_collate and [len(rows) for rows, _ in runs] == [len(ids)]:
            return Collated(self._batch(_travelling(self._recipe, runs[0][1]), others))
        items = [None] * len(ids)
        for rows, raw in runs:
            for row, image in zip(rows, _finished(self._recipe, raw), strict=True):
                items[row] = self._item(image, others, row)
        return items

    def _translate(self) -> None:
        """Translates the transform if it has changed, as it may in an epoch without workers."""
        transform = self._transform()
        if (description := f"{id(transform)} {transform!r}") == self._translated:
            return
        if transform is None:
            raise Obstacle("the dataset has no transform")
        translation = translate(transform, given="pil")
        if translation.untranslated:
            raise Obstacle("; ".join(map(str, translation.untranslated)))
        if translation.returns != "tensor" or any(step.mixes for step in translation.steps):
            raise Obstacle("the transform does not end in one tensor")
        self.steps = ", ".join(type(step).__name__ for step in translation.steps)
        recipe = Recipe(translation.steps, exif=self.applies_exif)
        self._recipe = recipe.bind(Schema({IMAGE: kinds.Image()}))
        self._translated = description
        self._pipeline: Pipeline | None = None

    def _pieces(self, files: list[bytes | str]) -> Any:
        """Yields the files that we decode, by row, in groups of a bounded size."""
        piece, size = {}, 0
        for row, file in enumerate(files):
            if content := self._plain_content(file):
                piece[row], size = content, size + len(content)
            if size > memory.PIECE_BYTES:
                yield piece
                piece, size = {}, 0
        if piece:
            yield piece

    def _plain_content(self, file: bytes | str) -> bytes | None:
        """Returns the file's bytes, or None unless we decode them just as the dataset would."""
        try:
            if not isinstance(file, bytes):
                with open(file, "rb", buffering=0) as opened:
                    file = opened.read()
            if len(file) > _LARGEST_FILE or (self.applies_exif and _XMP_TURNS.search(file)):
                return None
            if file.startswith(b"\xff\xd8\xff"):
                jpeg = read_jpeg_header(file, exif=False)
                pixels = jpeg.height * jpeg.width
                mode = {1: "L", 3: "RGB"}.get(jpeg.components)
            else:
                image = Image.open(io.BytesIO(file), formats=_OTHER_FORMATS)
                is_deep = image.format == "PNG" and file[_PNG_DEPTH_AT] > 8
                if is_deep or image.has_transparency_data:
                    return None
                pixels, mode = image.height * image.width, image.mode
        except Exception:
            return None
        is_plain = mode == "RGB" or (mode in ("L", "P") and self.takes_grey)
        return file if is_plain and pixels <= (Image.MAX_IMAGE_PIXELS or pixels) else None

    def _decode(self, files: dict[int, bytes], keys: list[int]) -> list[tuple[list[int], RawBatch]]:
        """Returns runs of rows that have one shape, with their pixels. A failed row is in none."""
        if (pipeline := self._pipeline) is None:
            pipeline = Pipeline(self._recipe)
            if self._pool and needs_fast_path(self._pool):
                here = Pool(self._pool.backend, device=self._pool.device, workers=0)
                placement = choose_for(here, self._recipe, NO_CLUSTER, in_trainer=True)
                pipeline = placement.applied_to(pipeline)
            self._pipeline = pipeline
        encoded = {
            IMAGE: blocks.column_of([*files.values()], pa.large_binary()),
            "index": np.array([*files], np.int64),
            blocks.KEY: np.array([keys[row] for row in files], np.uint64),
            blocks.FAILURE: blocks.failure_column([None] * len(files)),
        }
        block = pipeline.open(pipeline.decode(pa.table(encoded)))
        runs = (pipeline.collate(Rows(block, run), len(run), str) for run in block.uniform_runs())
        return [(raw.index.tolist(), raw) for raw in runs]


def _finished(recipe: BoundRecipe, raw: RawBatch, pixels: torch.Tensor | None = None) -> Any:
    raw = raw if pixels is None else replace(raw, fields={IMAGE: pixels.numpy()})
    return torch.as_tensor(Pipeline(recipe).finisher(_library)(raw)[IMAGE])


class _Unfinished(NamedTuple):
    """A batch that travels as bytes, a quarter of the size, and is normalised on unpickling."""

    recipe: BoundRecipe
    raw: RawBatch
    pixels: torch.Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return _finished, (*self,)


def _travelling(recipe: BoundRecipe, raw: RawBatch) -> Any:
    values = raw.fields[IMAGE]
    if data.get_worker_info() is None or values.dtype != np.uint8:
        return _finished(recipe, raw)
    pixels = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    return _Unfinished(replace(recipe, in_worker=()), replace(raw, fields={}), pixels)


class _ImageFolder(FastPath):
    def _inspect(self) -> None:
        dataset = self._dataset
        code = dataset.loader, type(dataset).__getitem__
        is_usual = all(getattr(f, "__module__", "") == type(dataset).__module__ for f in code)
        if not is_usual or "accimage" in dataset.loader.__name__ or dataset.target_transform:
            raise Obstacle("the ImageFolder has a loader or a target_transform of its own")

    def _transform(self) -> Any:
        self._inspect()
        return self._dataset.transform

    def _read(self, ids: list[int]) -> tuple[list[bytes | str], Any]:
        paths, labels = zip(*(self._dataset.samples[i] for i in ids), strict=True)
        return [*map(os.fsdecode, paths)], labels

    def _item(self, image: torch.Tensor, others: Any, row: int) -> Any:
        return image, others[row]

    def _batch(self, images: Any, others: Any) -> Any:
        return [images, default_collate(others)]


class _HuggingFace(FastPath):
    applies_exif = True

    def _inspect(self) -> None:
        dataset = self._dataset
        format = dataset.format
        pictures = known_datasets.image_columns(dataset)
        if format["type"] != "custom" or format["output_all_columns"]:
            raise Obstacle("the dataset has no transform over its columns")
        self._function = format["format_kwargs"]["transform"]
        self._trace = trace = tracing.trace(self._function, format["columns"])
        feature = dataset.features[trace.column]
        if trace.column not in pictures or not feature.decode or feature.mode not in (None, "RGB"):
            raise Obstacle(f"{trace.column!r} is no column of colour images")
        self.takes_grey = trace.is_converted or feature.mode == "RGB"
        self._unused = {
            key: tracing.StandIn(column, 0)
            for key, column in trace.fields.items()
            if column and column in pictures
        }
        if self._unused:
            self._check_that_collate_ignores_images()
        passed = {column for column in trace.fields.values() if column not in (None, *pictures)}
        self._files = dataset.with_format("arrow", columns=[trace.column])
        self._others = dataset.with_format(None, columns=[*passed]) if passed else None

    def _check_that_collate_ignores_images(self) -> None:
        with seeded(0):
            try:
                first = self._dataset[0]
            except Exception as error:
                raise Obstacle(f"its first item cannot be made: {error}") from None
            if not tracing.ignores(self._collate, first | self._unused):
                key = next(iter(self._unused))
                raise Obstacle(f"its items keep the PIL image {key!r}, and collate_fn uses it")

    def _transform(self) -> Any:
        if self._dataset.format["format_kwargs"].get("transform") is not self._function:
            self._inspect()
        return self._trace.transform

    def _read(self, ids: list[int]) -> tuple[list[bytes | str], Any]:
        cells = self._files[ids][self._trace.column].to_pylist()
        others = {} if self._others is None else self._others[ids]
        return [cell["bytes"] or cell["path"] for cell in cells], others

    def _item(self, image: torch.Tensor, others: Any, row: int) -> Any:
        def value(key: str, column: str | None) -> Any:
            if key in self._unused:
                return self._unused[key]
            return others[column][row] if column else image

        return {key: value(key, column) for key, column in self._trace.fields.items()}

    def _batch(self, images: Any, others: Any) -> Any:
        fields = self._trace.fields.items()
        return {key: default_collate(others[name]) if name else images for key, name in fields}
