"""Samples with more than one image. Each is made with the sample's key, so all get one draw."""

from collections.abc import Container
from dataclasses import dataclass, fields

import pyarrow as pa
import pyarrow.compute as pc

from actors import blocks, memory
from actors.kinds import Leading
from actors.schema import IMAGE, Schema, decoded_block
from actors.worker import Kept, Worker


def worker_class(schema: Schema) -> type[Worker]:
    return _WorkerOfSeveral if further_images(schema) else Worker


def further_images(schema: Schema) -> list[str]:
    return [name for name, kind in schema.items() if isinstance(kind, Leading) and name != IMAGE]


@dataclass(frozen=True)
class _WorkerOfSeveral(Worker):
    def plan(self, encoded: pa.Table, sound_rows: Container[int] = ()) -> pa.Table:
        return encoded

    def decode(self, block: pa.Table, keep_on_device: bool) -> tuple[pa.Table, Kept]:
        names = further_images(self.schema)
        schema = Schema({name: kind for name, kind in self.schema.items() if name not in names})
        work = Worker(schema, *(getattr(self, field.name) for field in fields(Worker)[1:]))
        first = block.drop_columns(names)
        decoded = work(first)
        columns = dict(zip(decoded.column_names, decoded.columns, strict=True))
        kinds = dict(Schema.of(decoded.schema))
        # The first image has settled which rows the block has room for, and the others follow it.
        rest = _with_column(first, blocks.FAILURE, decoded[blocks.FAILURE])
        for name in names:
            with memory.Allowance():
                # With all other fields, since a draw may depend on them.
                other = work(_with_column(rest, IMAGE, block[name]))
            for view, kind in Schema.of(other.schema).items():
                if isinstance(kind, Leading):
                    field = name if view == IMAGE else f"{name}_{view}"
                    columns[field], kinds[field] = other[view], kind
            failures = [
                failure and {**failure, "reason": f"its {name!r}: {failure['reason']}"}
                for failure in other[blocks.FAILURE].to_pylist()
            ]
            columns[blocks.FAILURE] = pc.coalesce(
                columns[blocks.FAILURE], blocks.failure_column(failures)
            )
            spent = pc.subtract(other[blocks.SECONDS], other[blocks.READ_SECONDS])
            columns[blocks.SECONDS] = pc.add(columns[blocks.SECONDS], spent)
        return decoded_block(columns, kinds), {}


def _with_column(table: pa.Table, name: str, column: pa.ChunkedArray) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, column)
