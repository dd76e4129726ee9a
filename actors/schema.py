"""What a sample is: named fields, each of a kind. To and from Arrow."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import pyarrow as pa

from actors import blocks, kinds
from actors.kinds import Following, Kind, Leading
from actors.kinds.objects import BOX_LABELS, BOXES, CROWD, KEYPOINTS, MASKS

IMAGE, LABEL = "image", "label"
_KIND = b"kind"
_OBJECT_KINDS: dict[str, Kind] = {
    BOXES: kinds.Boxes(),
    BOX_LABELS: kinds.BoxLabels(),
    CROWD: kinds.Crowd(),
    MASKS: kinds.Masks(),
    KEYPOINTS: kinds.Keypoints(),
}


class Schema(Mapping[str, Kind]):
    """`IMAGE` leads: operations work on it, whether it is an image, a volume or a vector."""

    def __init__(self, fields: Mapping[str, Kind]) -> None:
        self._fields = dict(fields)
        lead = self._fields[IMAGE]
        assert isinstance(lead, Leading)
        self.lead = lead
        followers = ((n, kind) for n, kind in fields.items() if isinstance(kind, Following))
        self.followers = dict(sorted(followers, key=lambda pair: pair[1].opens_late))
        self.unmovable = [name for name, kind in fields.items() if kind.is_unmovable]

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

    @property
    def has_objects(self) -> bool:
        return type(self.get(BOXES)) is kinds.Boxes


def object_kinds(names: Collection[str]) -> dict[str, Kind]:
    """Of the fields of detection among these. There are none without boxes and their labels."""
    is_detection = BOXES in names and BOX_LABELS in names
    return {name: kind for name, kind in _OBJECT_KINDS.items() if is_detection and name in names}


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
