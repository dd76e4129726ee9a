"""Fills a block. What the compiled core can make whole goes to it in one call, from file to row."""

from typing import NamedTuple

import numpy as np

from actors import operations as op
from actors.backends.cpu.compiled import REMAPS, leading_steps
from actors.codecs import Jpeg
from actors.core import library, tasks
from actors.kinds.label_map import Indices
from actors.operations.host import MAIN_VIEW
from actors.worker.block_work import BlockWork, FieldWork
from actors.worker.render import decoded_part, render, within
from actors.worker.sample import OpenSample


class _Output(NamedTuple):
    shape: tuple[int, ...]
    views: list[list[bytes]]


class _Job(NamedTuple):
    row: int
    sample: OpenSample
    jpeg: Jpeg
    part: op.Crop
    outputs: dict[str, _Output]


def fill(work: BlockWork) -> None:
    """Makes all rows of the block. Only one full-size image exists at a time."""
    reduced = work.settings.reduced
    work.why_no_core = library.why_not() or ""
    has_core = not (work.why_no_core or reduced)
    waiting = {field: list[_Job]() for field in work.media}
    for row in work.rows:
        work.begin(row)
        for field, jobs in waiting.items():
            sample = field.open(row)
            if has_core and sample and (job := field.attempt(row, _job, row, sample)):
                jobs.append(job)
                continue
            _run(field, jobs)  # first, since rows are written in order
            field.write(field.attempt(row, render, sample, reduced))
    for field, jobs in waiting.items():
        _run(field, jobs)


def _job(row: int, sample: OpenSample) -> _Job | None:
    jpeg = sample.content
    if not isinstance(jpeg, Jpeg) or (sample.pause and not sample.forks_at_once):
        return None
    part, outputs = decoded_part(sample, jpeg), {}
    for name, chains in (sample.views if sample.pause else {MAIN_VIEW: [sample]}).items():
        views, sides = [], chains[0].canvas.sides
        for chain in chains:
            operations = within(part, chain.operations)
            if any(type(operation) in REMAPS for operation in operations):
                return None  # each waiting row would hold a large array
            steps, _ = leading_steps(operations, (part.height, part.width))
            if chain.pause or len(steps) < len(operations) or chain.canvas.sides != sides:
                return None
            views.append(steps)
        outputs[name] = _Output((*sides, 3 * len(views)), views)
    for follower in sample.canvas.followers.values():
        if isinstance(follower, Indices):
            follower.settle()
    return _Job(row, sample, jpeg, part, outputs)


def _run(field: FieldWork, jobs: list[_Job]) -> None:
    """Runs the jobs in the core, writes their rows, and empties the list."""
    if not jobs:
        return
    rooms = {
        name: field.rooms(name, [job.outputs[name].shape for job in jobs])
        for name in jobs[0].outputs
    }
    call = tasks.CoreTasks()
    for at, (_, _, jpeg, part, outputs) in enumerate(jobs):
        area = jpeg.orientation, part.top, part.left, part.height, part.width
        places = [(rooms[name][at], output.views) for name, output in outputs.items()]
        call.add_jpeg(np.frombuffer(jpeg.data, np.uint8), area, places, jpeg.is_checked)
    for at, (job, is_done) in enumerate(zip(jobs, call.run(), strict=True)):
        if is_done:
            field.write({name: rooms[name][at] for name in job.outputs})
        else:
            field.write(field.attempt(job.row, render, job.sample))
    jobs.clear()
