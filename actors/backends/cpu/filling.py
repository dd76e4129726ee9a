"""Fills a block. What the compiled core can make whole goes to it in one call, from file to row."""

from typing import NamedTuple

import numpy as np

from actors import operations as op
from actors.backends.cpu.compiled import leading_steps
from actors.backends.cpu.rendering import decoded_part, render, within
from actors.block_work import BlockWork
from actors.kinds.label_map import Indices
from actors.media import Jpeg, library, tasks
from actors.samples import Sample
from actors.schema import IMAGE


class _Output(NamedTuple):
    shape: tuple[int, ...]
    views: list[list[bytes]]
    """The steps of each."""


class _Job(NamedTuple):
    row: int
    sample: Sample
    jpeg: Jpeg
    part: op.Crop
    outputs: dict[str, _Output]


def fill(work: BlockWork) -> None:
    """Only one full-size image exists at a time."""
    reduced = work.settings.reduced
    work.why_no_core = library.why_not() or ""
    has_core, waiting = not (work.why_no_core or reduced), list[_Job]()
    for row in work.rows:
        sample = work.open(row)
        if has_core and sample and (job := work.attempt(row, _job, row, sample)):
            waiting.append(job)
            continue
        _run(work, waiting)  # since rows are written in order
        work.write(work.attempt(row, render, sample, reduced))
    _run(work, waiting)


def _job(row: int, sample: Sample) -> _Job | None:
    jpeg = sample.content
    if not isinstance(jpeg, Jpeg) or jpeg.orientation != 1:
        return None
    if any(isinstance(one, Indices) for one in sample.canvas.followers.values()):
        return None  # each waiting row would hold a whole label map
    if sample.pause and not sample.forks_at_once:
        return None
    part, outputs = decoded_part(sample, jpeg), {}
    for name, chains in (sample.views if sample.pause else {IMAGE: [sample]}).items():
        views, sides = [], chains[0].canvas.sides
        for chain in chains:
            operations = within(part, chain.operations)
            steps, _ = leading_steps(operations, (part.height, part.width))
            if chain.pause or len(steps) < len(operations) or chain.canvas.sides != sides:
                return None
            views.append(steps)
        outputs[name] = _Output((*sides, 3 * len(views)), views)
    return _Job(row, sample, jpeg, part, outputs)


def _run(work: BlockWork, jobs: list[_Job]) -> None:
    """Writes their rows, and empties the list."""
    if not jobs:
        return
    rooms = {
        name: work.rooms(name, [job.outputs[name].shape for job in jobs])
        for name in jobs[0].outputs
    }
    call = tasks.Tasks()
    for at, (_, _, jpeg, part, outputs) in enumerate(jobs):
        area = part.top, part.left, part.height, part.width
        places = [(rooms[name][at], output.views) for name, output in outputs.items()]
        call.add_jpeg(np.frombuffer(jpeg.data, np.uint8), area, places, jpeg.is_checked)
    for at, (job, is_done) in enumerate(zip(jobs, call.run(), strict=True)):
        if is_done:
            work.write({name: rooms[name][at] for name in job.outputs})
        else:
            work.write(work.attempt(job.row, render, job.sample))
    jobs.clear()
