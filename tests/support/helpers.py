"""Imports no Ray, so that the back ends can be tested on a bare GPU machine."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa
from PIL import Image

import ingest
from actors import blocks, kinds
from actors.kinds.schema import Schema
from actors.operations import Canvas
from actors.worker.sample import Chain
from ingest.errors import error_for
from ingest.order.stream import Stream
from ingest.pipeline.block import Rows
from ingest.pipeline.collate import collate
from ingest.pipeline.pipeline import Pipeline
from ingest.pipeline.tickets import TicketWriter

IMAGES = Schema({"image": kinds.Image()})
SMALL = ingest.recipes.imagenet(size=16)
SMALL_EVAL = ingest.recipes.imagenet(size=16, train=False)


def write_photos(folder, count):
    """Distinct cuts of the two photographs that scikit-learn ships."""
    from sklearn.datasets import load_sample_images

    originals = load_sample_images().images
    rng = np.random.default_rng(0)
    for number in range(count):
        top, left, height, width = rng.integers([0, 0, 48, 48], [250, 450, 160, 160])
        path = folder / f"class{number % 4}" / f"{number:03}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(originals[number % 2][top : top + height, left : left + width]).save(path)
    return folder


def render(source, recipe, ids=None, seed=0, on=()):
    """Finished samples of an unshuffled epoch 0, made in this process, without Ray.

    `on` is a back end and a device.
    """
    ids = np.arange(len(source)) if ids is None else np.array(ids)
    block = _decode(source, recipe, ids, seed, on)
    finish = Pipeline(bound(recipe, source)).finisher()
    rows = (Rows(block, range(row, row + 1)) for row in range(len(ids)))
    return [finish(collate(row, 1, source.name))["image"][0] for row in rows]


def stored(source, ids=None):
    """The samples as their reader gives them, before decoding: a dict of columns."""
    ids = np.arange(len(source)) if ids is None else np.array(ids)
    block = source.catalog.reader()(source.catalog.locate(ids))
    for sample, failure in zip(ids, block[blocks.FAILURE].to_pylist(), strict=True):
        if failure:
            raise error_for(failure, source.name(sample))
    names = [name for name in block.column_names if not name.startswith("__")]
    columns = {name: blocks.values_of(blocks.whole(block[name])) for name in names}
    return {name: [values[row] for row in range(len(ids))] for name, values in columns.items()}


def pairs(source):
    found = stored(source)
    return list(zip(found["image"], found["label"], strict=True))


def batch_of(source, recipe, ids=None, seed=0, on=()):
    """Like `render`, but one whole batch."""
    return Pipeline(bound(recipe, source)).finisher()(raw_batch(source, recipe, ids, seed, on))


def raw_batch(source, recipe, ids=None, seed=0, on=(), size=None):
    ids = np.arange(len(source)) if ids is None else np.array(ids)
    block = _decode(source, recipe, ids, seed, on)
    return collate(Rows(block, range(len(ids))), size or len(ids), source.name)


def bound(recipe, source):
    return recipe.bind(source.catalog.schema, len(source.classes or ()))


def drawn(recipe, key, *sides):
    """The operations for a sample of these sides, up to any `Map` or `Views`."""
    schema = IMAGES if len(sides) == 2 else Schema({"image": kinds.Volume()})
    chain = Chain(canvas := Canvas(*sides), recipe.bind(schema).draw(key, canvas))
    return [*chain.operations, *filter(None, [chain.pause])]


def scheduler_of(loader):
    return loader.stepper._prefetcher.executor._scheduler


def pipeline_of(source, recipe, on=()):
    """`on` is a back end and a device."""
    pipeline = Pipeline.of(source.catalog, bound(recipe, source))
    return replace(pipeline, **dict(zip(("backend", "device"), on, strict=False)))


def ticket_of(source, recipe, ids, seed=0):
    """For these samples of an unshuffled epoch 0."""
    write = TicketWriter(source.catalog, bound(recipe, source).partners)
    return write(*Stream(len(source), seed, shuffle=False).at(np.array(ids)))


def _decode(source, recipe, ids, seed, on):
    block = pipeline_of(source, recipe, on).run(ticket_of(source, recipe, ids, seed))
    for row, failure in block.failures.items():
        raise error_for(failure, source.name(ids[row]))
    return block


def decode_bytes(data, recipe=None, key=0):
    """H,W,C pixels of one file's bytes, or its SampleError."""
    table = pa.table(
        {
            "image": pa.array([data], pa.large_binary()),
            "index": [0],
            blocks.KEY: pa.array([key], pa.uint64()),
            blocks.FAILURE: blocks.failure_column([None]),
        }
    )
    recipe = recipe or ingest.Recipe([])
    block = Pipeline(recipe.bind(IMAGES)).run(table)
    if block.failures:
        raise error_for(block.failures[0], "the bytes")
    return block.columns["image"].take([0])[0]


@contextmanager
def ranks(world_size, *args, **options):
    loaders = [
        ingest.Loader(*args, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    try:
        yield loaders
    finally:
        for loader in loaders:
            loader.close()


def dealt(step):
    """The real samples of one step's batches as (id, pixels), in the order of promise 1."""
    rows = [
        (row * len(step) + rank, int(batch["index"][row]), batch["image"][row].tobytes())
        for rank, batch in enumerate(step)
        for row in np.flatnonzero(batch["mask"])
    ]
    return [(sample, pixels) for _, sample, pixels in sorted(rows)]


def epoch_of(loaders):
    return [sample for step in zip(*loaders, strict=True) for sample in dealt(step)]


def ids_of(batches):
    return [sample for batch in batches for sample in batch["index"].tolist()]
