"""Parquet and Arrow."""

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import ingest
from tests.support.helpers import SMALL, batch_of, pairs, stored
from tests.support.writers import hugging_face

CLASSES = ["007", "NA", "b", "a"]


def test_the_hubs_layout(samples, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "README.md").write_text("a card")
    parts = {"train-00000-of-00002": samples[:40], "train-00001-of-00002": samples[40:90]}
    for name, rows in {**parts, "validation-00000-of-00001": samples[90:]}.items():
        hugging_face(rows, CLASSES).to_parquet(tmp_path / f"data/{name}.parquet", batch_size=16)
    train = ingest.open(tmp_path, split="train")
    assert pairs(train) == samples[:90] and train.classes == CLASSES
    assert train.name(57).endswith("train-00001-of-00002.parquet#17")
    assert pairs(ingest.open(tmp_path, split="val")) == samples[90:]
    reordered = ingest.open(tmp_path, split="val", classes=CLASSES[::-1])
    assert stored(reordered)["label"] == [3 - label for _, label in samples[90:]]
    with pytest.raises(ingest.SourceError, match=r"'train', 'validation'; choose one"):
        ingest.open(tmp_path)


def test_save_to_disk(samples, tmp_path):
    parts = {"train": samples[:80], "test": samples[80:]}
    sets = {name: hugging_face(rows, CLASSES) for name, rows in parts.items()}
    datasets.DatasetDict(sets).save_to_disk(tmp_path)
    for name, rows in parts.items():
        source = ingest.open(tmp_path, split=name)
        assert pairs(source) == rows and source.classes == CLASSES


@pytest.mark.parametrize("write", [pq.write_table, pyarrow.feather.write_feather])
def test_plain_binary_with_several_labels_and_columns(samples, tmp_path, write):
    table = {
        "Photo": [data for data, _ in samples[:3]],
        "cat": [True, False, True],
        "age": [0.5, 1, 2],
        "caption": ["NA", "", "007"],
        "vector": [[1, 2], [3, 4], [5, 6]],
    }
    write(pa.table(table), tmp_path / "file")
    source = ingest.open(tmp_path / "file", label=["cat", "age"], columns=["caption", "age"])
    batch = batch_of(source, SMALL)
    assert batch["label"].dtype == np.float32 and batch["caption"] == table["caption"]
    assert batch["label"].tolist() == [[1, 0.5], [0, 1], [1, 2]] and batch["age"][0] == 0.5
    vectors = batch_of(ingest.open(tmp_path / "file", label="vector"), SMALL)["label"]
    assert vectors.tolist() == table["vector"]


def test_a_row_without_bytes_is_a_bad_sample(samples, tmp_path):
    images = [{"bytes": samples[0][0], "path": None}, {"bytes": None, "path": "a.jpg"}, None]
    pq.write_table(pa.table({"image": images}), tmp_path / "a.parquet")
    for row in (1, 2):
        with pytest.raises(ingest.SampleError, match=rf"#{row}: its row holds no image bytes"):
            stored(ingest.open(tmp_path), [0, row])


def test_page_checksums_are_checked(samples, tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"image": [d for d, _ in samples]}), path, write_page_checksum=True)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ingest.SourceError, match=r"a\.parquet: it is damaged.* bytes 4 to"):
        stored(ingest.open(path))


@pytest.mark.slow
def test_a_row_group_over_2_gb(samples, tmp_path):
    def image(number):
        return samples[number % 100][0] + number.to_bytes(4) + bytes(2 << 20)

    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    pieces = [pa.array([(image(n + m), None) for m in range(50)], kind) for n in range(0, 1100, 50)]
    pq.write_table(pa.table({"image": pa.chunked_array(pieces)}), tmp_path / "a.parquet")
    del pieces
    footer = pq.read_metadata(tmp_path / "a.parquet")
    assert footer.num_row_groups == 1 and footer.row_group(0).total_byte_size > 1 << 31
    assert stored(ingest.open(tmp_path), [1099, 0])["image"] == [image(1099), image(0)]
