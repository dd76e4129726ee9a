"""Captions from each layout, against the texts that were written or that COCO's file has."""

import json
from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import ingest
from ingest import tools
from ingest.transforms import Map, RandomResizedCrop
from tests.support import buckets
from tests.support.helpers import ranks
from tests.support.layouts import parquet, png, tar, write

TEXTS = [
    'a "cat",  asleep\r\non two lines',
    "一只 3 岁的猫",
    "قطة\u200f e\u0301 é 🐱",
    "NA",
    "=1+1 <b>007</b>",
    "",
]
NAMES = [f"{n}.png" for n in range(len(TEXTS))]
BOX = "0 0.5 0.5 0.2 0.2\n"
RECIPE = ingest.Recipe([RandomResizedCrop(4)])


def beside(folder="", ending="txt", encoding="utf-8", texts=TEXTS):
    files = {f"{folder}{n}.{ending}": f" {t}\r\n".encode(encoding) for n, t in enumerate(texts)}
    return [*(folder + name for name in NAMES), files]


def jsonl(key, texts=TEXTS, folder=lambda n: ""):
    rows = ({"file_name": folder(n) + NAMES[n], key: text} for n, text in enumerate(texts))
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


def shard(texts=TEXTS, **more):
    members = {}
    for n, text in enumerate(texts):
        members |= {f"{n}.png": png(), **{f"{n}.{end}": data for end, data in more.items()}}
        members |= {} if text is None else {f"{n}.txt": f"{text}\n".encode()}
    return tar(members)


def table(texts=TEXTS, name="caption", **more):
    return parquet({"image": [png()] * len(texts), name: texts, **more}, row_group_size=4)


def in_classes(n):
    return "a/" if n < 3 else "b/"


def captions_of(source):
    with ingest.Loader(source, RECIPE, batch_size=len(source), shuffle=False) as loader:
        return next(iter(loader))["caption"]


CLASSES = [in_classes(n) + name for n, name in enumerate(NAMES)]
CSV = "file_name,text\n" + "".join(
    '{},"{}"\n'.format(name, text.replace('"', '""'))
    for name, text in zip(NAMES, TEXTS, strict=True)
)
LAYOUTS = {
    "flat": (beside(), {}),
    "a BOM": (beside(encoding="utf-8-sig"), {}),
    "UTF-16": (beside(encoding="utf-16"), {}),
    "upper case": (beside(ending="TXT"), {}),
    "two endings in a name": (beside(ending="png.txt"), {}),
    "a split": (beside("train/") + beside("val/"), {"split": "val"}),
    "kohya": (beside("img/10_sks dog/", "caption"), {"label": False}),
    "kohya's one folder": (beside("10_sks dog/"), {}),
    "an own ending": (beside(ending="tags") + beside(texts="x"), {"caption": "tags"}),
    "classes": ([*CLASSES, {f"{in_classes(n)}{n}.txt": t for n, t in enumerate(TEXTS)}], {}),
    "metadata.jsonl": ([*NAMES, {"metadata.jsonl": jsonl("text")}], {}),
    "metadata.csv": ([*NAMES, {"metadata.csv": CSV}], {}),
    "metadata, no labels": ([*NAMES, {"metadata.jsonl": jsonl("text")}], {"label": False}),
    "metadata of a split": (
        [*(f"train/{name}" for name in NAMES), {"train/metadata.jsonl": jsonl("caption")}],
        {"split": "train"},
    ),
    "metadata and classes": ([*CLASSES, {"metadata.jsonl": jsonl("text", folder=in_classes)}], {}),
    "an own column": ([*NAMES, {"metadata.jsonl": jsonl("prompt")}], {"caption": "prompt"}),
    "WebDataset": ([{"0.tar": shard(cls=b"1")}], {}),
    "img2dataset": (
        [{"00000.tar": shard(json=b"{}"), "00000.parquet": table(), "00000_stats.json": "{}"}],
        {},
    ),
    "img2dataset's files": ([*beside("00000/"), {"00000_stats.json": "{}"}], {}),
    "Parquet": ([{"0.parquet": table()}], {}),
    "Parquet's TEXT": ([{"0.parquet": table(name="TEXT")}], {}),
    "Parquet's dictionary": ([{"0.parquet": table(pa.array(TEXTS).dictionary_encode())}], {}),
    "Parquet's lists": ([{"0.parquet": table([[text] for text in TEXTS])}], {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_text_stays_as_written(tmp_path, layout):
    files, options = LAYOUTS[layout]
    source = ingest.open(write(tmp_path, *files), **options)
    assert captions_of(source) == TEXTS == [source[i]["caption"] for i in range(len(source))]
    assert ("label" in source.schema) == (
        "classes" in layout or layout in ("WebDataset", "kohya's one folder")
    )
    if "caption" not in options:  # states that were saved without captions still fit
        plain = ingest.open(tmp_path, **options, caption=False)
        assert "caption" not in plain.schema and plain.fingerprint == source.fingerprint


SOME, FEW = [*TEXTS[:5], None], [*TEXTS[:2], *[None] * 4]
PARTIAL = {
    "flat": beside(texts=TEXTS[:5]),
    "classes": [*CLASSES, {f"{in_classes(n)}{n}.txt": TEXTS[n] for n in range(5)}],
    "metadata": [*NAMES, {"metadata.jsonl": jsonl("text", SOME)}],
    "WebDataset": [{"0.tar": shard(SOME)}],
    "Parquet": [{"0.parquet": table(SOME)}],
    "an empty list": [{"0.parquet": table([*([text] for text in TEXTS[:5]), []])}],
    "labelled WebDataset": [{"0.tar": shard(SOME, cls=b"1")}],
    "labelled Parquet": [{"0.parquet": table(SOME, label=[0] * 6)}],
}


@pytest.mark.parametrize("layout", PARTIAL)
def test_a_missing_caption_is_refused(tmp_path, layout):
    write(tmp_path, *PARTIAL[layout])
    with pytest.raises(ingest.SourceError, match=r"without a caption: .*5.*caption=False.*allow_"):
        ingest.open(tmp_path)
    some = ingest.open(tmp_path, allow_incomplete=True)
    assert captions_of(some) == TEXTS[:5] and some.ignored["samples without a caption"] == 1
    assert some.version != ingest.open(tmp_path, caption=False).version
    for options in ({"caption": False}, {"label": False}):
        whole = ingest.open(tmp_path, **options)
        assert len(whole) == 6 and "caption" not in whole.schema


@pytest.mark.parametrize(
    "files",
    [
        [*CLASSES, {"a/0.txt": "blurred", "README.txt": "Pets"}],
        [{"0.tar": shard(FEW, cls=b"1")}],
        [{"0.parquet": table(FEW, label=[0] * 6)}],
        [{"0.parquet": table(name="text", label=[0] * 6)}],
    ],
)
def test_labelled_data_with_notes_opens_whole(tmp_path, files):
    source = ingest.open(write(tmp_path, *files))
    assert len(source) == 6 and [*source.schema] == ["image", "label"]


def test_boxes_or_captions(tmp_path):
    both = write(tmp_path / "both", "0.png", "1.png", {"0.txt": BOX, "1.txt": "a cat"})
    with pytest.raises(ingest.SourceError, match=r"0\.txt.*format='yolo'.*1\.txt.*caption=True"):
        ingest.open(both)
    assert captions_of(ingest.open(both, caption=True)) == [BOX.strip(), "a cat"]
    boxes = write(tmp_path / "boxes", "0.png", "1.png", {"0.txt": BOX, "1.txt": ""})
    assert ingest.open(boxes).format == "yolo"
    assert [*ingest.open(boxes, label=False).schema] == ["image"]
    number = write(tmp_path / "number", "0.png", {"0.txt": "7"})
    with pytest.raises(ingest.SourceError, match=r"0\.txt holds annotations.*caption=True"):
        ingest.open(number)


def test_two_kinds_of_file_and_none(tmp_path):
    with pytest.raises(ingest.ConfigError, match="caption=True finds no captions"):
        ingest.open(write(tmp_path, *NAMES), caption=True)
    with pytest.raises(ingest.SourceError, match="caption='txt' or caption='caption'"):
        ingest.open(write(tmp_path, *beside(), *beside(ending="caption")))


def test_a_bad_file_is_its_samples_error(tmp_path):
    write(tmp_path, "0.png", "1.png", {"0.txt": "café".encode("cp1252"), "1.txt": "a" * 2**21})
    source = ingest.open(tmp_path)
    with pytest.raises(ingest.SampleError, match=r"0\.png.*caption 0\.txt.*encoding='cp1252'"):
        source[0]
    with pytest.raises(ingest.SampleError, match="limit of 1 MiB"):
        source[1]
    assert ingest.open(tmp_path, encoding="cp1252")[0]["caption"] == "café"


def test_columns_still_gives_all_of_a_list(tmp_path):
    write(tmp_path, {"0.parquet": table([["a", "b"], ["c"]])})
    assert captions_of(ingest.open(tmp_path, columns=["caption"])) == [["a", "b"], ["c"]]


def drawn(source, world_size, epochs=1):
    """Each epoch's caption and pixels of each sample."""
    found = {}
    with ranks(world_size, source, RECIPE, batch_size=2, seed=3, last="pad") as loaders:
        for epoch in range(epochs):
            for batch in (batch for loader in loaders for batch in loader):
                texts = batch.get("caption", batch["index"])
                rows = zip(batch["index"], texts, batch["image"], strict=True)
                found |= {(epoch, i): (text, image.tobytes()) for i, text, image in rows if i >= 0}
    return found


def test_coco_draws_one_of_five_whatever_the_ranks(data):
    path = data / "coco/annotations/captions_val2017.json"
    file, own = json.loads(path.read_text()), defaultdict(list)
    for entry in file["annotations"]:
        own[f"{entry['image_id']:012}.jpg"].append(entry["caption"])
    source = ingest.open(data / "coco", split="val", caption=True)
    assert source.fingerprint == ingest.open(path).fingerprint and len(source) == 14
    assert "caption" not in ingest.open(data / "coco", split="val").schema
    found = drawn(source, 1, epochs=2)
    assert found == drawn(source, 3, epochs=2)
    assert all(text in own[source.name(i)[-16:]] for (_, i), (text, _) in found.items())
    assert any(found[0, i][0] != found[1, i][0] for i in range(14))
    assert source[0]["caption"] == own[source.name(0)[-16:]][0]
    plain = drawn(ingest.open(path, caption=False), 1, epochs=2)
    assert all(plain[place][1] == pixels for place, (_, pixels) in found.items())


def test_each_caption_is_as_likely(tmp_path):
    write(tmp_path, {"0.parquet": table([["a", "b", "c"]] * 900)})
    counts = Counter(captions_of(ingest.open(tmp_path)))
    assert all(250 < counts[text] < 350 for text in "abc")


def several(folder):
    lists = [[f"{n} {word}" for word in ("one", "two", "三")] for n in range(6)]
    return write(folder, *NAMES, {"metadata.jsonl": jsonl("text", lists)})


def test_a_map_tokenises_the_drawn_caption_in_workers(tmp_path, local_workers):
    def tokenise(sample, rng):
        return sample | {"tokens": np.frombuffer(sample["caption"].encode().ljust(8), np.uint8)}

    recipe = ingest.Recipe([RandomResizedCrop(4), Map(tokenise)])
    with ingest.Loader(ingest.open(several(tmp_path)), recipe, batch_size=6) as loader:
        batch = next(iter(loader.torch()))
    assert [bytes(row.tolist()).decode().strip() for row in batch["tokens"]] == batch["caption"]
    assert [int(text[0]) for text in batch["caption"]] == batch["index"].tolist()


def test_mix(tmp_path):
    one, many = ingest.open(write(tmp_path / "a", *beside())), ingest.open(several(tmp_path / "b"))
    texts = captions_of(ingest.mix([one, many], weights=[1, 1]))
    assert texts[:6] == TEXTS and [text[0] for text in texts[6:]] == [*"012345"]
    with pytest.raises(ingest.ConfigError, match="source 1 of the mix has no captions"):
        ingest.mix([one, ingest.open(tmp_path / "a", caption=False)], weights=[1, 1])
    labelled = write(tmp_path / "c", *LAYOUTS["classes"][0])
    parts = [ingest.open(labelled), ingest.open(labelled, caption=False)]
    with pytest.raises(ingest.ConfigError, match=r"has no captions.*caption=False"):
        ingest.mix(parts, weights=[1, 1])


@pytest.mark.parametrize("make", [several, lambda folder: write(folder, *beside())])
def test_pack(tmp_path, make):
    source = ingest.open(make(tmp_path / "data"))
    tools.pack(str(tmp_path / "data"), str(tmp_path / "pack"))
    assert drawn(ingest.open(tmp_path / "pack"), 2, epochs=2) == drawn(source, 1, epochs=2)


def test_a_mended_caption_changes_the_version_alone(tmp_path):
    before = ingest.open(write(tmp_path, *beside()))
    version = before.version
    after = ingest.open(write(tmp_path, {"0.txt": "a dog"}))
    assert after.version != version and after.fingerprint == before.fingerprint


def test_in_a_bucket(tmp_path, monkeypatch):
    with buckets.serving() as bucket:
        for name, value in bucket.environment.items():
            monkeypatch.setenv(name, value)
        uri = bucket.upload(write(tmp_path, *LAYOUTS["classes"][0]), "pets")
        assert captions_of(ingest.open(uri)) == TEXTS


def test_check_and_preview(tmp_path, cli):
    folder, sheets = write(tmp_path / "data", *beside(texts=TEXTS[:5])), set()
    (bad,) = cli("check", folder, status=1)["bad"]
    assert bad["name"].endswith("5.png") and "no caption" in bad["reason"]
    for text in ("猫", "犬", "word " * 12 + "cat", "word " * 12 + "dog", "\x1b[31m" * 999):
        write(folder, {"5.txt": text})
        cli("preview", folder, "--output", tmp_path / "sheet.png")
        sheets.add(Image.open(tmp_path / "sheet.png").tobytes())
    assert len(sheets) == 5
