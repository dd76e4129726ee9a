"""Tiny datasets, written file by file."""

import io
import tarfile
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.support.helpers import stored


@cache
def png(value=0):
    """Grey, so that it serves as a label map too."""
    Image.new("L", (4, 4), value).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write(root, *items):
    """Names of images, and dicts from a name to its content."""
    for item in items:
        for name, data in ({item: png()} if isinstance(item, str) else item).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return root


def tar(members, mode="w", **options):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode, **options) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def parquet(columns, **options):
    pq.write_table(pa.table(columns), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def labels_of(source):
    """Class names where there are any, and for a label map its first pixel."""
    labels = stored(source)["label"]
    if isinstance(labels[0], bytes):
        return [Image.open(io.BytesIO(data)).getpixel((0, 0)) for data in labels]
    if getattr(labels[0], "ndim", 0):
        return [row.tolist() for row in labels]
    return [source.classes[label] if source.classes else label for label in labels]


def names_of(source, root):
    return [source.name(i).removeprefix(f"{root}/") for i in range(len(source))]
