"""Does all of a block's work that is not for a device, and writes down the rest as a plan."""

from collections.abc import Container

import pyarrow as pa

from actors import blocks
from actors import operations as op
from actors.backends.plans import device_plan, fusion
from actors.backends.plans.columns import PlannedView
from actors.backends.plans.device_plan import CELL, FILE, PIXELS, FieldPlan, PlannedRow
from actors.codecs import Bitmap, Jpeg
from actors.codecs.video import Clip
from actors.kinds import RawArray
from actors.operations.host import MAIN_VIEW
from actors.worker.block_work import BlockWork, FieldWork
from actors.worker.render import render
from actors.worker.sample import OpenSample


def plan(encoded: pa.Table, work: BlockWork, checked_rows: Container[int] = ()) -> pa.Table:
    """Returns the planned block. A sample that no device can make is made here.

    The JPEGs of `checked_rows` are known to be undamaged.
    """
    plans = {field: FieldPlan(field.name, len(encoded)) for field in work.media}
    on_host: list[str | None] = [None] * len(encoded)
    for row in work.rows:
        work.begin(row)
        for field, planned in plans.items():
            sample = field.open(row)
            if obstacle := field.attempt(row, _obstacle, sample):
                on_host[row] = obstacle
                field.write(field.attempt(row, render, sample))
                planned.append(None)
            else:
                planned.append(field.attempt(row, _plan, field, sample, row in checked_rows))
                field.write(None)
    block = work.block().append_column(blocks.ON_HOST, pa.array(on_host, pa.string()))
    return device_plan.with_plans(block, encoded, plans.values())


def _views(sample: OpenSample) -> list[tuple[str, list[op.Operation]]]:
    """Returns each view's operations, with those that the views share repeated for each."""
    done = sample.content.applied if isinstance(sample.content, RawArray) else 0
    shared = sample.operations[done:]
    if not isinstance(sample.pause, op.Fork):
        return [(MAIN_VIEW, shared)]
    return [(name, shared + v.operations) for name, views in sample.views.items() for v in views]


def _obstacle(sample: OpenSample) -> str | None:
    """Returns the name of what keeps the whole sample on the host, or None."""
    if isinstance(sample.content, Bitmap) and not sample.content.is_rgb:
        return "An image that is not 8-bit RGB"
    views = sample.views.values() if isinstance(sample.pause, op.Fork) else [[sample]]
    if pause := next((view.pause for some in views for view in some if view.pause), None):
        return getattr(pause, "name", "Views")  # later draws depend on its result
    drawn = (operation for _, operations in _views(sample) for operation in operations)
    return next((type(o).__name__ for o in drawn if not fusion.can_lower(o)), None)


def _plan(field: FieldWork, sample: OpenSample, is_checked: bool) -> PlannedRow:
    content = sample.content
    assert not isinstance(content, Clip), "videos are made on the host"
    if isinstance(content, RawArray):
        shape = content.values.shape
    else:
        shape = content.height, content.width, 3
    chains = [
        PlannedView(field.column_of(name), *fusion.lower(operations, shape))
        for name, operations in _views(sample)
    ]
    if isinstance(content, RawArray):
        sides = content.values.size // (3 * shape[-2]) + 1, shape[-2]  # an image of as many values
        return PlannedRow(
            [chain._replace(largest=sides) for chain in chains], CELL, (0, 0, *sides), sides
        )
    region = _narrow([chain.operations[0] for chain in chains])
    if isinstance(content, Jpeg) and content.is_plain:
        if not is_checked:  # a device's decoder silently fills in what is damaged
            content.check()
        return PlannedRow(chains, FILE, region, shape[:2])
    return PlannedRow(chains, PIXELS, region, region[2:], content.decode(op.Crop(*region)))


def _narrow(firsts: list[fusion.Resample]) -> tuple[int, int, int, int]:
    """Returns the region that holds all these windows, and makes them count from its corner."""
    top, left = (min(first.start[axis] for first in firsts) for axis in (0, 1))
    bottom, right = (max(f.start[axis] + f.before[axis] for f in firsts) for axis in (0, 1))
    for first in firsts:
        first.start = first.start[0] - top, first.start[1] - left
    return top, left, bottom - top, right - left
