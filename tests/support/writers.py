"""Datasets written by each format's own library."""

import importlib
import pickle
import sys
import types
from importlib.util import find_spec
from pathlib import Path

import numpy as np


def mosaic(module):
    """A module of mosaicml-streaming, without the text-model packages that its top level wants."""
    if "streaming" not in sys.modules:
        root = Path(find_spec("streaming").origin).parent
        for name, folder in (("streaming", root), ("streaming.base", root / "base")):
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [str(folder)]
    return importlib.import_module(f"streaming.base.{module}")


def samples_of(source):
    """A folder's samples as (bytes, label)."""
    labels = source.catalog.listed_labels()
    return [(Path(source.name(i)).read_bytes(), int(labels[i])) for i in range(len(source))]


def write_mds(folder, rows, columns=None, **options):
    if columns is None:
        columns = {"image": "jpeg", "label": "int"}
        rows = ({"image": data, "label": label} for data, label in rows)
    with mosaic("format").MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for row in rows:
            writer.write(row)
    return folder


def write_tars(folder, samples, per_shard, ending="tar"):
    import webdataset

    folder.mkdir(parents=True, exist_ok=True)
    for start in range(0, len(samples), per_shard):
        with webdataset.TarWriter(str(folder / f"s-{start // per_shard:04}.{ending}")) as writer:
            for number, (data, label) in enumerate(samples[start : start + per_shard], start):
                writer.write({"__key__": f"{number:05}", "jpg": data, "cls": label})
    return folder


def hugging_face(samples, classes=None, **columns):
    import datasets

    images = [{"bytes": data, "path": None} for data, _ in samples]
    table = {"image": images, "label": [label for _, label in samples], **columns}
    dataset = datasets.Dataset.from_dict(table).cast_column("image", datasets.Image(decode=False))
    return dataset.cast_column("label", datasets.ClassLabel(names=classes)) if classes else dataset


def write_parquet(folder, samples, per_group, classes=None):
    folder.mkdir(parents=True, exist_ok=True)
    hugging_face(samples, classes).to_parquet(folder / "part.parquet", batch_size=per_group)
    return folder


def example(**features):
    import tensorflow as tf

    def feature(value):
        values = value if isinstance(value, list) else [value]
        if isinstance(values[0], bytes):
            return tf.train.Feature(bytes_list=tf.train.BytesList(value=values))
        if isinstance(values[0], int):
            return tf.train.Feature(int64_list=tf.train.Int64List(value=values))
        return tf.train.Feature(float_list=tf.train.FloatList(value=values))

    features = tf.train.Features(feature={name: feature(v) for name, v in features.items()})
    return tf.train.Example(features=features).SerializeToString()


def write_tfrecords(folder, samples, per_shard, compression=""):
    import tensorflow as tf

    folder.mkdir(parents=True, exist_ok=True)
    starts = range(0, len(samples), per_shard)
    for number, start in enumerate(starts):
        path = folder / f"train-{number:05}-of-{len(starts):05}"
        with tf.io.TFRecordWriter(str(path), compression) as writer:
            for data, label in samples[start : start + per_shard]:
                writer.write(example(**{"image/encoded": data, "image/class/label": label}))
    return folder


def write_arrayrecord(folder, samples, options):
    from array_record.python.array_record_module import ArrayRecordWriter

    folder.mkdir(parents=True, exist_ok=True)
    writer = ArrayRecordWriter(str(folder / "all.array_record"), options)
    for data, label in samples:
        writer.write(example(image=data, label=label))
    writer.close()
    return folder


def write_arrow(folder, samples):
    hugging_face(samples).save_to_disk(folder, num_shards=3)
    return folder


WRITERS = {
    "mds": lambda to, rows: write_mds(to, rows, size_limit=30_000, hashes=["sha1"]),
    "mds zstd": lambda to, rows: write_mds(
        to, rows, size_limit=30_000, compression="zstd", hashes=["xxh64"]
    ),
    "tar": lambda to, rows: write_tars(to, rows, 30),
    "tar gz": lambda to, rows: write_tars(to, rows, 11, "tar.gz"),
    "parquet": lambda to, rows: write_parquet(to, rows, 9),
    "arrow": write_arrow,
    "tfrecord": lambda to, rows: write_tfrecords(to, rows, 30),
    "tfrecord gz": lambda to, rows: write_tfrecords(to, rows, 30, "GZIP"),
    "arrayrecord": lambda to, rows: write_arrayrecord(to, rows, "group_size:1"),
    "arrayrecord grouped": lambda to, rows: write_arrayrecord(to, rows, "group_size:7"),
}


PATCH = [8, 12, 10]


def write_volumes(folder, count=11, patch=PATCH):
    """Channel 0 numbers the voxels from 1, and channel 1 repeats the label."""
    folder.mkdir(exist_ok=True)
    for case in range(count):
        sides = 6 + 3 * case, 20, 9 + case
        y = np.zeros((*sides, 1), np.uint8)
        y[1:4, 2:6, 3:8], y[-2:, -3:, -2:] = bool(case), 2 * bool(case)
        numbers = np.arange(1, y.size + 1).reshape(y.shape)
        x = np.concatenate([numbers, y], 3).astype(np.float32)
        np.save(folder / f"case_{case}_x.npy", np.asfortranarray(x) if case % 2 else x)
        np.save(folder / f"case_{case}_y.npy", y)
    config = {"patch_size": patch, "spacings": [1.0] * len(patch), "n_class": 3, "in_channels": 2}
    (folder / "config.pkl").write_bytes(pickle.dumps(config))
    (folder / "._case_0_x.npy").write_bytes(b"\0\5\26\7")
    return folder
