"""What a sample is: named fields, each of a kind. To and from Arrow."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from actors import blocks, kinds
from actors.kinds import Following, Kind, Leading

IMAGE, LABEL = "image", "label"
_KIND = b"kind"


class Schema(Mapping[str, Kind]):
    """`IMAGE` leads: operations work on it, whether it is an image, a volume or a vector."""

    def __init__(self, fields: Mapping[str, Kind]) -> None:
        self._fields = dict(fields)
        lead = self._fields[IMAGE]
        assert isinstance(lead, Leading)
        self.lead = lead
        self.followers = {n: kind for n, kind in fields.items() if isinstance(kind, Following)}

    @classmethod
    def usual(cls, encoded: pa.Table, **stated: Kind) -> "Schema":
        """Unless stated otherwise, `IMAGE` holds images, and a `LABEL` of files label maps."""
        usual: dict[str, Kind] = {IMAGE: kinds.Image()}
        if LABEL in encoded.column_names and encoded[LABEL].type == pa.large_binary():
            usual[LABEL] = kinds.LabelMap()
        names = (name for name in encoded.column_names if name != "index" and name[:2] != "__")
        known = usual | stated
        return cls({name: known.get(name) or plain_kind(name, encoded[name]) for name in names})

    @classmethod
    def of(cls, decoded: pa.Schema) -> "Schema":
        tagged = (field for field in decoded if field.metadata)
        return cls({field.name: kinds.KINDS[field.metadata[_KIND].decode()]() for field in tagged})

    def __getitem__(self, name: str) -> Kind:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    @property
    def has_label_maps(self) -> bool:
        return type(self.get(LABEL)) is kinds.LabelMap


def plain_kind(name: str, column: pa.Array | pa.ChunkedArray) -> Kind:
    """Of a field that operations leave alone."""
    if not blocks.are_numbers(column):
        return kinds.Text()
    return kinds.Label() if name == LABEL else kinds.Numbers()


def decoded_block(columns: Mapping[str, Any], fields: Mapping[str, Kind]) -> pa.Table:
    """It records each field's kind, since a recipe may add fields to the source's."""
    table = pa.table(columns)
    tags = {name: {_KIND: kind.name} for name, kind in fields.items()}
    schema = pa.schema(field.with_metadata(tags.get(field.name, {})) for field in table.schema)
    return pa.Table.from_arrays(table.columns, schema=schema)
