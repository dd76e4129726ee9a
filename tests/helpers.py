import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from PIL import Image
from sklearn.datasets import load_sample_images

import ingest
from actors import blocks
from ingest.batches import Block, Rows, assemble, error_for
from ingest.frameworks.numpy import NumpyFinisher
from ingest.order.stream import Stream
from ingest.runtime.plan import Decode
from ingest.tickets import TicketWriter

REPOSITORY = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
SMALL = ingest.recipes.imagenet(size=16)
SMALL_EVAL = ingest.recipes.imagenet(size=16, train=False)


def write_photos(folder, count):
    """Distinct cuts of the two photographs that scikit-learn ships."""
    originals = load_sample_images().images
    rng = np.random.default_rng(0)
    for number in range(count):
        top, left, height, width = rng.integers([0, 0, 48, 48], [250, 450, 160, 160])
        path = folder / f"class{number % 4}" / f"{number:03}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(originals[number % 2][top : top + height, left : left + width]).save(path)
    return folder


def render(source, recipe, ids=None, seed=0):
    """Finished samples of an unshuffled epoch 0, made in this process, without Ray."""
    ids = np.arange(len(source)) if ids is None else np.array(ids)
    ticket = TicketWriter(source, Stream(len(source), seed, shuffle=False))(ids)
    block = Block(Decode(recipe, source._reader())(ticket))
    for row, failure in block.failures.items():
        raise error_for(failure, source.name(ids[row]))
    finish = NumpyFinisher(recipe)
    rows = (Rows(block, range(row, row + 1)) for row in range(len(ids)))
    return [finish(assemble(row, 1, source.name))["image"][0] for row in rows]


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
    block = Block(Decode(recipe or ingest.Recipe([]))(table))
    if block.failures:
        raise error_for(block.failures[0], "the bytes")
    return block.columns["image"].stack(0, 1)[0].copy()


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


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


@contextmanager
def started(*command, cwd=None, **environment):
    """A process in a session of its own. It and its children are gone afterwards."""
    process = subprocess.Popen(
        [str(part) for part in command],
        cwd=cwd,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        yield process
    finally:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        process.kill()
        process.wait()


def run(*command, status=0, timeout=280, **options):
    with started(*command, **options) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    assert process.returncode == status, stdout + stderr
    return subprocess.CompletedProcess(command, status, stdout, stderr)
