"""`open` on datasets and lists of files, and batches of any shape."""

import csv
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

import ingest
from ingest import transforms as T
from tests.support.helpers import SMALL, SMALL_EVAL, ids_of, ranks

PLAIN = ingest.Recipe([], train=False, layout="channels_last")


@pytest.fixture(scope="module")
def files(source):
    return [source.name(i) for i in range(len(source))]


def pixels(path):
    return np.asarray(Image.open(path).convert("RGB"))


def batches(*arguments, **options):
    with ingest.Loader(*arguments, **options) as loader:
        return list(loader)


class Lazy:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, i):
        if isinstance(self.items[i], Exception):
            raise self.items[i]
        return self.items[i]


FORMS = {
    "bytes": lambda path: Path(path).read_bytes(),
    "path": Path,
    "PIL": Image.open,
    "array": pixels,
    "tensor": lambda path: torch.tensor(pixels(path)).permute(2, 0, 1),
}


@pytest.mark.parametrize("form", [*FORMS, "mixed"])
def test_every_form_of_image_gives_the_folders_batches(form, source, files):
    forms = [*FORMS.values()] if form == "mixed" else [FORMS[form]]
    items = [(forms[i % len(forms)](path), int(path[-9])) for i, path in enumerate(files[::5])]
    own = ingest.open(Lazy(items))
    (ours,), (theirs,) = (
        batches(s, SMALL, batch_size=20) for s in (own, source.select(range(0, 100, 5)))
    )
    np.testing.assert_equal(ours, theirs)
    assert own.labels.tolist() == [item[1] for item in items]


def test_a_dataset_runs_in_the_workers(executor, files):
    items = [{"image": Path(path).read_bytes(), "text": path} for path in files[:10]]
    items[3] = KeyError("no such key")
    with ingest.Loader(ingest.open(Lazy(items)), SMALL_EVAL, batch_size=10, max_errors=1) as loader:
        (batch,) = loader
    assert batch["text"] == [*files[:3], files[0], *files[4:10]]
    assert loader.errors[0].name == "Lazy[3]" and "in __getitem__" in str(loader.errors[0])


def test_pil_images_follow_the_rules_for_files(data):
    paths = [p for p in sorted((data / "odd").rglob("*.jpg")) if "cmyk" in p.name.lower()][:1]
    paths += [p for p in (data / "odd").rglob("*") if p.stem in ("basn3p08", "basn4a08")]
    paths += list((data / "odd").rglob("*_6.jpg"))[:1]
    assert len(paths) == 4
    opened = ingest.open([Image.open(path) for path in paths])
    for i, path in enumerate(paths):
        upright = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
        expected = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
        expected = expected.convert("RGB")
        assert np.abs(opened[i]["image"] - np.asarray(expected, float)).mean() < 1


def test_arrays_keep_their_type():
    images = np.random.default_rng(0).random((6, 9, 8, 5), np.float32)
    (batch,) = batches(ingest.open(images), PLAIN, batch_size=6)
    np.testing.assert_array_equal(batch["image"], images, strict=True)


def test_labels_of_each_kind():
    image, mask = np.zeros((4, 6, 3), np.uint8), np.arange(24).reshape(4, 6)

    def label(values, **options):
        opened = ingest.open(Lazy([(image, value) for value in values]), **options)
        flip = ingest.Recipe([T.RandomHorizontalFlip(1)], train=False)
        return batches(opened, flip, batch_size=9)[0]["label"].tolist()

    assert label([torch.tensor(3), np.int8(1), True]) == [3, 1, 1]
    assert label([0.5, 2]) == [0.5, 2]
    assert label([[1, 2], torch.ones(2)]) == [[1, 2], [1, 1]]
    assert label(["dog", "cat"], classes=["cat", "dog"]) == [1, 0]
    masks = [mask, torch.tensor(mask)[None], Image.fromarray(mask.astype(np.uint8))]
    assert label(masks) == [mask[:, ::-1].tolist()] * 3
    with pytest.raises(ingest.ConfigError, match="classes="):
        label(["dog"])
    with pytest.raises(ingest.SampleError, match=r"Lazy\[1\].*0.5"):
        label([1, 0.5])
    with pytest.raises(ingest.SourceError, match="3 parts"):
        ingest.open([(image, image, 1)])


def test_hugging_face(source, files):
    import datasets

    kinds = {"img": datasets.Image(), "label": datasets.ClassLabel(names=source.classes)}
    kinds |= {"caption": datasets.Value("string"), "tokens": datasets.List(datasets.Value("int32"))}
    tokens = [[*range(i % 4)] for i in range(100)]
    columns = {"img": files, "label": source.labels, "caption": files, "tokens": tokens}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(kinds))
    opened = ingest.open(datasets.DatasetDict(train=dataset), split="train")
    assert opened.classes == source.classes
    assert ingest.open(dataset.select([99, 0])).labels.tolist() == [3, 0]
    (ours,) = batches(opened, SMALL, batch_size=100, ragged=("tokens",))
    assert ours.pop("caption") == [files[i] for i in ours["index"]]
    assert [row.tolist() for row in ours.pop("tokens")] == [tokens[i] for i in ours["index"]]
    np.testing.assert_equal(ours, batches(source, SMALL, batch_size=100)[0])


def test_an_image_folder_is_read_as_files(source, photos):
    from torchvision.datasets import ImageFolder

    opened = ingest.open(torch.utils.data.Subset(ImageFolder(photos), [99, 1]))
    assert [opened.name(0), opened.classes] == [source.name(99), source.classes]


def test_a_list_of_files_keeps_its_order(files, tmp_path):
    odd = tmp_path / "a [1] {b,c}.JPG"
    odd.write_bytes(Path(files[0]).read_bytes())
    paths = [files[7], odd, files[2]]
    opened = pickle.loads(pickle.dumps(ingest.open(paths, labels=["b", "a", "b"])))
    assert (opened.classes, opened.labels.tolist()) == (["a", "b"], [1, 0, 1])
    for i, path in enumerate(paths):
        assert opened.name(i) == str(path) and np.array_equal(opened[i]["image"], pixels(path))
    assert ingest.open(np.array(files)).labels is None and len(ingest.open(files[:1])) == 1
    with pytest.raises(ingest.ConfigError, match="each of 3"):
        ingest.open(paths, labels=[1])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=80),
    st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any),
)
def test_a_split_covers_the_source_in_proportion(labels, weights):
    shares = np.array(weights) / sum(weights)
    whole = ingest.open([f"/{i}.jpg" for i in range(len(labels))], labels=labels)
    parts = whole.split(shares, seed=1)
    names = [part.name(i) for part in parts for i in range(len(part))]
    assert sorted(names) == sorted(map(whole.name, range(len(labels))))
    for part, share in zip(parts, shares, strict=True):
        counts = np.bincount(part.labels, minlength=7)
        assert (np.abs(counts - share * np.bincount(labels, minlength=7)) < 1).all()
        assert abs(len(part) - share * len(labels)) < 2


def test_a_split_depends_on_its_seed_alone(source, written):
    def held_out(whole, seed):
        part = whole.split([0.8, 0.2], seed=seed)[1]
        return [part[i]["image"].tobytes() for i in range(len(part))]

    assert held_out(source, 0) == held_out(ingest.open(written("mds")), 0) != held_out(source, 1)
    assert [len(part) for part in source.split([90, 10])] == [90, 10]
    with pytest.raises(ingest.ConfigError, match=r"add up to 0\.9"):
        source.split([0.8, 0.1])


@pytest.mark.parametrize("format", ["items", "manifest", "parquet"])
def test_several_images_get_one_draw(format, files, tmp_path):
    rows = []
    for number, path in enumerate(files[:12]):
        Image.fromarray(255 - pixels(path)).save(inverse := tmp_path / f"{number}.png")
        rows.append({"left": path, "right": str(inverse), "label": number})
    Path(rows[5]["right"]).write_bytes(b"\x89PNG broken")
    encoded = [{**r, **{k: Path(r[k]).read_bytes() for k in ("left", "right")}} for r in rows]
    pq.write_table(pa.Table.from_pylist(encoded), tmp_path / "a.parquet", row_group_size=5)
    with open(tmp_path / "a.csv", "w") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    location = {"items": encoded, "manifest": tmp_path / "a.csv", "parquet": tmp_path / "a.parquet"}
    opened = ingest.open(location[format], image=["left", "right"])
    recipe = ingest.Recipe([T.RandomCrop(20), T.RandomHorizontalFlip()])
    with ingest.Loader(opened, recipe, batch_size=12, max_errors=1) as loader:
        (batch,) = loader
    np.testing.assert_array_equal(batch["image"], 255 - batch["right"])
    assert sorted(batch["index"]) == [-1, *range(5), *range(6, 12)]
    assert "its 'right'" in loader.errors[0].reason
    np.testing.assert_array_equal(opened[0]["right"], 255 - pixels(files[0]))
    row = recipe(opened[int(batch["index"].max())])
    np.testing.assert_array_equal(row["right"], batch["right"][batch["index"].argmax()])


@pytest.mark.parametrize("mixing", [T.MixUp(), T.CutMix(), T.RandomChoice([T.MixUp(), T.CutMix()])])
def test_several_images_are_mixed_alike(files, mixing):
    items = [{"image": path, "right": path, "label": n % 2} for n, path in enumerate(files[:8])]
    recipe = ingest.Recipe([T.CenterCrop(20), T.Normalize([0], [1]), mixing])

    def loader(*images, **options):
        source = ingest.open(items, image=[*images], columns=[], classes=["a", "b"])
        return ingest.Loader(source, recipe, batch_size=4, pool=ingest.Pool(workers=0), **options)

    for pair, single in zip(loader("image", "right"), loader("image"), strict=True):
        for name, expected in ("image", "image"), ("right", "image"), ("label", "label"):
            np.testing.assert_array_equal(pair[name], single[expected])
    with pytest.raises(ingest.ConfigError, match="not ragged"):
        loader("image", "right", ragged="right")


def test_ragged_images_with_fillers(source, files):
    few = source.select(range(5))
    with ranks(2, few, PLAIN, batch_size=2, last="pad", ragged="image") as loaders:
        first, second = (list(loader.torch()) for loader in loaders)
    for batch in (*first, *second):
        for image, sample in zip(batch["image"], batch["index"].tolist(), strict=True):
            assert torch.equal(image, torch.tensor(pixels(files[sample]))) or not image.any()
            assert image.any() == (sample >= 0)
    assert ids_of(first + second) == [0, 2, 4, -1, 1, 3, -1, -1]


def test_ragged_and_collate_change_no_pixel(source):
    recipe = ingest.Recipe([*SMALL.steps, T.RandomErasing(1)])
    stacked = batches(source, recipe, batch_size=50)[1]
    ragged = batches(source, recipe, batch_size=50, ragged=("image", "label"))[1]
    rows = batches(source, recipe, batch_size=50, collate=list)[1]
    assert isinstance(ragged["image"], list)
    for name, values in stacked.items():
        np.testing.assert_array_equal(np.stack(ragged[name]), values, strict=True)
        np.testing.assert_array_equal(np.stack([row[name] for row in rows]), values, strict=True)


def test_collate_gets_tensors_of_any_size(source):
    def widths(rows):
        return [row["image"].size(1) for row in rows]

    with ingest.Loader(source, PLAIN, batch_size=100, collate=widths) as loader:
        assert list(loader.torch(map=sum)) == [sum(s["image"].shape[1] for s in source)]
        with pytest.raises(ingest.ConfigError, match="TensorFlow takes no"):
            loader._stepper_of_stacks()
    with pytest.raises(ingest.ConfigError, match="'imgae'"):
        batches(source, PLAIN, batch_size=2, ragged=["imgae"])
