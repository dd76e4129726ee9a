import json
import shutil

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import ingest
from tests.support.helpers import pairs, stored
from tests.support.writers import example, samples_of, write_arrayrecord


@pytest.fixture(scope="module")
def cifar_sample(data):
    return data / "tfds/cifar_sample/1.0.0"


def tfds_pairs(folder, split):
    import tensorflow_datasets as tfds

    dataset = tfds.builder_from_directory(str(folder)).as_dataset(
        split=split,
        decoders={"image": tfds.decode.SkipDecoding()},
        read_config=tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False),
    )
    return [(row["image"], row["label"]) for row in dataset.as_numpy_iterator()]


@pytest.mark.parametrize(
    ("name", "split"),
    [("cifar_sample/1.0.0", "train"), ("cifar_sample/1.0.0", "all"), ("mnist/3.0.1", "test")],
)
def test_the_shared_sets_equal_tfds_reading(data, name, split):
    folder = data / "tfds" / name
    assert pairs(ingest.open(folder, split=split)) == tfds_pairs(folder, split)


@pytest.mark.parametrize(
    ("split", "labels"),
    [
        ("train[:10%]", "054461718411017360847259358495"),
        ("train[95%:]+validation[:3]", "194815399608674401"),
    ],
)
def test_the_published_slices(cifar_sample, split, labels):
    assert "".join(map(str, stored(ingest.open(cifar_sample, split=split))["label"])) == labels


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data())
def test_slices_select_what_tfds_selects(cifar_sample, draw):
    import tensorflow_datasets as tfds

    unit, limit = draw.draw(st.sampled_from([("", 70), ("%", 100), ("shard", 3)]))
    ends = [draw.draw(st.none() | st.integers(-limit * (unit != "shard"), limit)) for _ in "ab"]
    assume(ends != [None, None] and (ends[1], unit) != (0, "shard"))  # TFDS takes 0 for "no end"
    split = "validation[{}:{}]".format(*("" if end is None else f"{end}{unit}" for end in ends))
    try:
        parts = tfds.builder_from_directory(str(cifar_sample)).info.splits[split].file_instructions
    except ValueError:
        parts = []
    if not (expected := [f"{p.filename}#{p.skip + row}" for p in parts for row in range(p.take)]):
        with pytest.raises(ingest.ConfigError):
            ingest.open(cifar_sample, split=split)
    else:
        source = ingest.open(cifar_sample, split=split)
        assert [source.name(i) for i in range(len(source))] == expected


@pytest.mark.parametrize("split", ["train[:301]", "train[:101%]", "train[3shard]", "all[:3]", "a["])
def test_bad_slices(cifar_sample, split):
    with pytest.raises(ingest.ConfigError):
        ingest.open(cifar_sample, split=split)


def test_names_versions_and_aliases(data, cifar_sample):
    source = ingest.open(data / "tfds/cifar_sample", split="val")
    assert len(source) == 70 and source.classes[:2] == ["airplane", "automobile"]
    assert ingest.open(data / "tfds/mnist", split="test").classes == list("0123456789")
    reordered = ingest.open(cifar_sample, split="val", classes=source.classes[::-1])
    assert stored(reordered)["label"] == [9 - label for label in stored(source)["label"]]
    with pytest.raises(ingest.SourceError, match=r"'train', 'validation'; choose one with split="):
        ingest.open(cifar_sample)
    with pytest.raises(ingest.SourceError, match=r"mnist-train\.tfrecord-00000-of-00001"):
        ingest.open(data / "tfds/mnist", split="train")


def test_the_older_description(cifar_sample, tmp_path):
    folder = shutil.copytree(cifar_sample, tmp_path / "old", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    label = {"type": "os.system", "content": json.dumps({"num_classes": 10})}
    features = {"type": "x.FeaturesDict", "content": {"label": label}}
    (folder / "features.json").write_text(json.dumps(features))
    (folder / "label.labels.txt").unlink()
    assert ingest.open(folder, split="train").classes == list("0123456789")


def test_array_record_as_tfds_writes_it(data, tmp_path):
    import tensorflow_datasets as tfds

    photos = samples_of(ingest.open(data / "imagenet", split="val"))
    features = {"picture": tfds.features.Image(), "kind": tfds.features.ClassLabel(num_classes=8)}

    class Photos(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("picture", "kind"),
                disable_shuffling=True,
            )

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return enumerate({"picture": data, "kind": label} for data, label in photos)

    Photos(data_dir=tmp_path, file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    source = ingest.open(tmp_path / "photos", split="train")
    assert pairs(source) == photos and not source.catalog.chunks


@pytest.mark.parametrize("codec", ["uncompressed", "brotli", "snappy", "zstd", "transpose"])
def test_array_records_that_span_blocks(data, tmp_path, codec):
    photos = samples_of(ingest.open(data / "imagenet", split="val"))
    write_arrayrecord(tmp_path, photos, f"group_size:1,{codec}")
    assert pairs(ingest.open(tmp_path)) == photos


def test_plain_records_with_named_keys(samples, tmp_path):
    import tensorflow as tf

    path = tmp_path / "records.bin"
    with tf.io.TFRecordWriter(str(path)) as writer:
        for number, (data, _) in enumerate(samples[:3]):
            writer.write(example(photo=data, age=number / 2, box=[number, 1], note="é".encode()))
        writer.write(example(photo=data))
    source = ingest.open(path, label="age", columns=["box", "note"])
    found = stored(source, range(3))
    assert found["label"] == [0, 0.5, 1] and found["note"] == ["é"] * 3
    assert np.array_equal(found["box"], [[0, 1], [1, 1], [2, 1]])
    with pytest.raises(ingest.SampleError, match=r"#3: .*'box' is missing"):
        stored(source)
