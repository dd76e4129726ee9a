"""The data code of typical training scripts. Each gives the arguments of its `DataLoader`."""

import contextlib
import io
import json
import random
import tarfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps
from torch.utils.data import Dataset, Subset, TensorDataset
from torchvision import datasets
from torchvision import transforms as T
from torchvision.transforms import functional as F

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TIMES = 400  # that each file appears in an epoch
TOKENS = 77


def _photos(data: Path) -> list[Path]:
    return sorted(data.glob("imagenet/train/*/*"))


def _floats() -> list:
    return [T.ToTensor(), T.Normalize(MEAN, STD)]


def _crop_and_flip() -> T.Compose:
    return T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), *_floats()])


def _folder(data: Path, transform) -> Dataset:
    dataset = datasets.ImageFolder(data / "imagenet/train", transform)
    return Subset(dataset, [*range(len(dataset))] * TIMES)


class Captioned(Dataset):
    """Photographs with COCO's captions, and a tokeniser trained on those."""

    def __init__(self, data: Path, transform) -> None:
        from tokenizers import Tokenizer, models, pre_tokenizers, trainers

        found = json.loads((data / "coco/annotations/captions_train2017.json").read_text())
        self.captions = [one["caption"] for one in found["annotations"]]
        self.files, self.transform = [*map(str, _photos(data))] * TIMES, transform
        self.tokenizer = Tokenizer(models.BPE())
        self.tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        self.tokenizer.train_from_iterator(self.captions, trainers.BpeTrainer(show_progress=False))
        self.tokenizer.enable_padding(length=TOKENS)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict:
        image = Image.open(self.files[index]).convert("RGB")
        tokens = self.tokenizer.encode(self.captions[index % len(self.captions)])
        return {"image": self.transform(image), "tokens": torch.tensor(tokens.ids)}


def folder(data: Path, _: Path) -> dict:
    return {"dataset": _folder(data, _crop_and_flip()), "batch_size": 64, "shuffle": True}


def captions(data: Path, _: Path) -> dict:
    return {"dataset": Captioned(data, _crop_and_flip()), "batch_size": 64, "shuffle": True}


def randaugment(data: Path, _: Path) -> dict:
    """With DeiT's settings."""
    from timm.data import create_transform

    settings = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    transform = create_transform(224, is_training=True, interpolation="bicubic", **settings)
    return {"dataset": Captioned(data, transform), "batch_size": 64, "shuffle": True}


class TenViews:
    """DINO's two large and eight small views."""

    def __init__(self) -> None:
        large = [self._view(224, (0.4, 1), *odds) for odds in ((1, 0), (0.1, 0.2))]
        self.views = large + [self._view(96, (0.05, 0.4), 0.5, 0)] * 8

    def __call__(self, image: Image.Image) -> list[torch.Tensor]:
        return [view(image) for view in self.views]

    def _view(self, side: int, scale: tuple, blur: float, solarise: float) -> T.Compose:
        def effects(image: Image.Image) -> Image.Image:
            if random.random() < blur:
                image = image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))
            return ImageOps.solarize(image) if random.random() < solarise else image

        crop = T.RandomResizedCrop(side, scale, interpolation=T.InterpolationMode.BICUBIC)
        colour = [T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8), T.RandomGrayscale(0.2)]
        return T.Compose([crop, T.RandomHorizontalFlip(), *colour, effects, *_floats()])


def dino(data: Path, _: Path) -> dict:
    return {"dataset": _folder(data, TenViews()), "batch_size": 16, "shuffle": True}


def tars(data: Path, scratch: Path) -> dict:
    """A WebDataset pipeline that makes its own batches, as OpenCLIP's does."""
    import webdataset

    with tarfile.open(scratch / "photos.tar", "w") as tar:
        for number, photo in enumerate(_photos(data)):
            for suffix, content in (("jpg", photo.read_bytes()), ("cls", b"%d" % (number % 8))):
                member = tarfile.TarInfo(f"{number:06}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    shards = webdataset.WebDataset([str(scratch / "photos.tar")] * TIMES, shardshuffle=100)
    samples = shards.shuffle(300).decode("pil").to_tuple("jpg", "cls")
    return {"dataset": samples.map_tuple(_crop_and_flip(), int).batched(64), "batch_size": None}


class Detection(datasets.CocoDetection):
    """What torchvision's detection reference does by default: masks from polygons, and a flip."""

    def __getitem__(self, index: int) -> tuple:
        image, objects = super().__getitem__(index)
        objects = [one for one in objects if not one["iscrowd"]]
        boxes = torch.tensor([one["bbox"] for one in objects]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        masks = torch.stack([self._mask(one["segmentation"], image) for one in objects])
        if torch.rand(1) < 0.5:
            image, masks = F.hflip(image), masks.flip(-1)
            boxes[:, [0, 2]] = image.width - boxes[:, [2, 0]]
        target = {"boxes": boxes, "masks": masks, "image_id": self.ids[index]}
        for name, key in (("labels", "category_id"), ("area", "area"), ("iscrowd", "iscrowd")):
            target[name] = torch.tensor([one[key] for one in objects])
        return F.convert_image_dtype(F.pil_to_tensor(image), torch.float32), target

    def _mask(self, polygons: list, image: Image.Image) -> torch.Tensor:
        from pycocotools import mask

        parts = mask.decode(mask.frPyObjects(polygons, image.height, image.width))
        return torch.as_tensor(parts).any(dim=2)


def _side_by_side(samples: list) -> tuple:
    return tuple(zip(*samples, strict=True))


def detection(data: Path, _: Path) -> dict:
    with contextlib.redirect_stdout(io.StringIO()):
        coco = Detection(
            data / "coco/train2017", data / "coco/annotations/instances_train2017.json"
        )
    used = [at for at, image in enumerate(coco.ids) if coco.coco.imgToAnns[image]]
    dataset = Subset(coco, used * 10 * TIMES)
    return {"dataset": dataset, "batch_size": 2, "shuffle": True, "collate_fn": _side_by_side}


def table(*_: Path) -> dict:
    """Rows of numbers, which cost next to nothing, so that only the loader is measured."""
    dataset = TensorDataset(torch.randn(3_000_000, 8), torch.randint(10, (3_000_000,)))
    return {"dataset": dataset, "batch_size": 256, "shuffle": True}


class Windows(Dataset):
    """Stretches of a tokenised text, each with the tokens that follow."""

    def __init__(self) -> None:
        self.text = np.random.default_rng(0).integers(50_000, size=2_000_000, dtype=np.uint16)

    def __len__(self) -> int:
        return len(self.text) - 257

    def __getitem__(self, index: int) -> tuple:
        window = torch.from_numpy(self.text[index : index + 257].astype(np.int64))
        return window[:-1], window[1:]


def tokens(*_: Path) -> dict:
    return {"dataset": Windows(), "batch_size": 64, "shuffle": True}
