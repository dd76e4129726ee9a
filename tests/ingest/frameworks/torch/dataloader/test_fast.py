"""The fast path of `ingest.DataLoader` gives what the dataset itself would."""

import builtins
import logging
import random
import shutil
from itertools import islice

import pytest
import torch
from PIL import Image, ImageFile
from torch.utils import data as D
from torchvision import transforms as V
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import ingest
from tests.support.loaders import EVAL, ONE_LEVEL, TRAIN, assert_same


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("collate", [None, lambda items: D.default_collate(items)[::-1]])
def test_an_image_folder_takes_the_fast_path(photos, collate, workers):
    dataset = D.random_split(ImageFolder(photos, EVAL), [0.3, 0.7])[0]
    with ingest.DataLoader(dataset, 8, num_workers=workers, collate_fn=collate) as ours:
        assert ours.path == "fast", ours
        assert_same(list(ours), list(D.DataLoader(dataset, 8, collate_fn=collate)), **ONE_LEVEL)


def test_the_fast_path_resumes_and_follows_a_new_transform(photos):
    dataset = ImageFolder(photos, TRAIN)
    whole, cut, resumed = (ingest.DataLoader(dataset, 20, True, seed=0) for _ in range(3))
    list(islice(cut, 2))
    resumed.load_state_dict(cut.state_dict())
    assert_same(list(resumed), list(whole)[2:])
    dataset.transform = V.Compose([V.Resize((8, 8)), V.PILToTensor()])
    images, _ = next(iter(whole))
    assert (whole.path, whole.epoch, images.shape[2], images.dtype) == ("fast", 1, 8, torch.uint8)


def test_it_says_what_kept_it_from_the_fast_path(photos, caplog):
    class WithIndex(ImageFolder):
        def __getitem__(self, i):
            return *super().__getitem__(i), i

    datasets = {
        "WithIndex": WithIndex(photos, EVAL),
        "Lambda": ImageFolder(photos, V.Compose([EVAL, V.Lambda(torch.neg)])),
        "target_transform": ImageFolder(photos, EVAL, float),
    }
    for why, dataset in datasets.items():
        with caplog.at_level(logging.WARNING):
            ours = ingest.DataLoader(dataset, 4)
        assert ours.path == "as written" and why in ours.reason in caplog.text
        assert_same(next(iter(ours)), next(iter(D.DataLoader(dataset, 4))))


def in_place(batch):
    batch["pixel_values"] = [EVAL(image.convert("RGB")) for image in batch["image"]]
    return batch


def pick(items):
    return torch.stack([item["pixel_values"] for item in items]), [item["label"] for item in items]


def anew(batch):
    return {"x": [*map(EVAL, batch["image"])], "y": batch["label"], "name": batch["name"]}


def relabelled(batch):
    return {"x": [*map(EVAL, batch["image"])], "y": [int(label == 1) for label in batch["label"]]}


def padded(batch):
    return {"name": [name.ljust(max(map(len, batch["name"]))) for name in batch["name"]]}


@pytest.fixture(scope="module")
def hugging_face(source):
    import datasets

    paths = [source.name(i) for i in range(0, 100, 9)]
    columns = {"image": paths, "label": source.labels[::9], "name": [*map(str, range(12))]}
    return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())


@pytest.mark.parametrize(
    ("transform", "collate", "path"),
    [
        (in_place, pick, "fast"),
        (anew, None, "fast"),
        (in_place, lambda items: [item["image"].size for item in items], "as written"),
        (relabelled, None, "as written"),
        (padded, None, "as written"),
    ],
)
def test_hugging_face(hugging_face, transform, collate, path):
    dataset = hugging_face.with_transform(transform)
    ours = ingest.DataLoader(dataset, 8, collate_fn=collate)
    assert ours.path == path, ours
    assert_same(list(ours), list(D.DataLoader(dataset, 8, collate_fn=collate)), **ONE_LEVEL)


def test_a_hugging_face_transform_gets_whole_batches(hugging_face):
    dataset = hugging_face.with_transform(lambda b: {"x": [random.random()] * len(b["name"])})
    assert [len(batch["x"].unique()) for batch in ingest.DataLoader(dataset, 4)] == [1, 1, 1]


def test_the_dataset_itself_decodes_nothing(photos, monkeypatch):
    monkeypatch.setattr(Image.Image, "convert", None)
    assert len([*ingest.DataLoader(ImageFolder(photos, TRAIN), 50)]) == 2


def outcomes(loader):
    """Each batch, or the built-in type of its error."""
    batches = iter(loader)
    for _ in range(len(loader)):
        try:
            yield next(batches)
        except Exception as error:
            yield next(kind for kind in type(error).__mro__ if kind in vars(builtins).values())


def assert_as_with_torch(dataset, size, **options):
    ours = ingest.DataLoader(dataset, size, **options)
    assert ours.path == "fast", ours
    theirs = outcomes(D.DataLoader(dataset, size, **options | {"num_workers": 0}))
    for one, other in zip(outcomes(ours), theirs, strict=True):
        assert_same(one, other)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["folder", "converted", "unconverted"])
def test_odd_files_are_decoded_as_pillow_decodes_them(data, kind):
    import datasets

    to_tensor = V.PILToTensor()
    dataset = ImageFolder(
        data / "odd", to_tensor, is_valid_file=lambda name: "licences" not in name, allow_empty=True
    )
    assert len(dataset) > 200
    if kind != "folder":
        table = datasets.Dataset.from_dict({"image": [path for path, _ in dataset.samples]})
        functions = {
            "converted": lambda b: {"x": [to_tensor(one.convert("RGB")) for one in b["image"]]},
            "unconverted": lambda b: {"x": [to_tensor(one) for one in b["image"]]},
        }
        dataset = table.cast_column("image", datasets.Image()).with_transform(functions[kind])
    assert_as_with_torch(dataset, 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 1])
def test_pillows_settings_and_odd_indices_count(photos, tmp_path, monkeypatch, workers):
    shutil.copytree(photos, tmp_path / "photos")
    dataset = ImageFolder(tmp_path / "photos", V.Compose([V.CenterCrop(16), V.PILToTensor()]))
    with open(dataset.samples[1][0], "r+b") as file:
        file.truncate(file.seek(0, 2) - 40)
    subset = D.Subset(dataset, [0, 1, 2, -1, 99, 100])
    assert_as_with_torch(subset, 2, num_workers=workers)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_as_with_torch(subset, 2, num_workers=workers)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert_as_with_torch(subset, 2, num_workers=workers)


def test_images_of_several_sizes_reach_collate_fn(photos):
    assert_as_with_torch(ImageFolder(photos, V.PILToTensor()), 7, collate_fn=list)


def test_the_type_of_float_is_kept(photos):
    steps = [v2.CenterCrop(16), v2.PILToTensor(), v2.ToDtype(torch.bfloat16)]
    assert_as_with_torch(ImageFolder(photos, v2.Compose(steps)), 50, num_workers=1)


def test_a_transform_that_changes_within_an_epoch_or_a_worker(photos):
    def shrink(_):
        dataset.transform.transforms[0].size = 8, 8

    dataset = ImageFolder(photos, V.Compose([V.CenterCrop(16), V.ToTensor()]))
    images, _ = next(iter(ingest.DataLoader(dataset, 2, num_workers=1, worker_init_fn=shrink)))
    batches = iter(ingest.DataLoader(dataset, 2))
    before, _, after = next(batches)[0], shrink(0), next(batches)[0]
    assert [one.shape[-1] for one in (images, before, after)] == [8, 16, 8]


def test_a_pool_chooses_the_back_end(photos):
    dataset, pool = ImageFolder(photos, EVAL), ingest.Pool("torch", device="cpu", workers=0)
    ours, theirs = ingest.DataLoader(dataset, 8, pool=pool), D.DataLoader(dataset, 8)
    assert (next(iter(ours))[0] - next(iter(theirs))[0]).abs().mean() < 2 / 255 / 0.25
    with pytest.raises(ingest.ConfigError, match="needs the fast path"):
        ingest.DataLoader(range(4), pool=pool)
