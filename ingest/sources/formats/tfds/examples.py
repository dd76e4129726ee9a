"""`tf.train.Example`, without TensorFlow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf import descriptor_pb2, message, message_factory, text_format

from actors import blocks
from actors.blocks.failures import BadSample
from ingest.sources.readers.record_fields import RecordFields
from ingest.sources.readers.records import Parts

_SCHEMA = """
name: "example.proto" package: "ingest"
message_type { name: "Bytes" field { name: "value" number: 1 label: 3 type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: 3 type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "value" number: 1 label: 3 type: TYPE_INT64 } }
message_type { name: "Feature"
  field { name: "bytes" number: 1 label: 1 type_name: "Bytes" }
  field { name: "floats" number: 2 label: 1 type_name: "Floats" }
  field { name: "integers" number: 3 label: 1 type_name: "Integers" } }
message_type { name: "Entry"
  field { name: "key" number: 1 label: 1 type: TYPE_BYTES }
  field { name: "feature" number: 2 label: 1 type_name: "Feature" } }
message_type { name: "Features" field { name: "entries" number: 1 label: 3 type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 label: 1 type_name: "Features" } }
"""
_IMAGE_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"II*\0", b"MM\0*")

Unframe = Callable[[memoryview, int], bytes | memoryview]
"""A function from a container's record at this offset to its payload."""


@cache
def _example_class() -> Any:
    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([schema])["ingest.Example"]


def parse(payload: bytes | memoryview, offset: int) -> dict[str, list[Any]]:
    try:
        entries = _example_class().FromString(bytes(payload)).features.entries
    except message.DecodeError:
        raise BadSample(f"the record at byte {offset:,} is no tf.train.Example") from None
    return {
        entry.key.decode(errors="replace"): [
            *(
                entry.feature.bytes.value
                or entry.feature.integers.value
                or entry.feature.floats.value
            )
        ]
        for entry in entries
    }


def is_picture(values: list[Any]) -> bool:
    return len(values) == 1 and isinstance(values[0], bytes) and values[0].startswith(_IMAGE_MAGIC)


def type_of(values: list[Any]) -> pa.DataType:
    """Returns a field's type, as far as one record shows it."""
    if values and isinstance(values[0], bytes):
        try:
            for text in values:
                text.decode()
        except UnicodeDecodeError:
            return pa.large_binary()
        return pa.large_string() if len(values) == 1 else pa.list_(pa.string())
    if len(values) != 1:
        return blocks.ARRAYS
    return pa.int64() if isinstance(values[0], int) else pa.float32()


@dataclass(frozen=True)
class ExampleParser:
    unframe: Unframe
    stored: Mapping[str, pa.DataType]
    fields: RecordFields

    def __repr__(self) -> str:
        return repr((self.stored, self.fields))

    @property
    def types(self) -> Mapping[str, pa.DataType]:
        return self.fields.types

    def __call__(self, parts: Parts, offset: int) -> Mapping[str, Any]:
        features = parse(self.unframe(parts[0] or memoryview(b""), offset), offset)

        def read(name: str, kind: pa.DataType) -> Any:
            try:
                return _value(features[name], kind)
            except (KeyError, ValueError, AttributeError):
                found = f"{features[name]!r:.60}" if name in features else "missing"
                raise BadSample(
                    f"in the record at byte {offset:,}, {name!r} is {found}, unlike in the first"
                ) from None

        return self.fields.values(
            lambda name: read(name, pa.large_binary()), lambda name: read(name, self.stored[name])
        )


def _value(values: list[Any], kind: pa.DataType) -> Any:
    if kind == blocks.ARRAYS:
        return np.array(values, np.int64 if values and isinstance(values[0], int) else np.float32)
    if pa.types.is_list(kind):
        return [text.decode() for text in values]
    (value,) = values
    if kind == pa.large_string():
        return value.decode()
    if not isinstance(value, {pa.int64(): int, pa.float32(): float}.get(kind, bytes)):
        raise ValueError(value)
    return value
