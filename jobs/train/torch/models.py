"""The torch networks that `--model` names."""

import warnings
from collections import OrderedDict
from itertools import pairwise

import torch
from torch import nn

from ingest import ConfigError
from jobs.flags.values import did_you_mean
from jobs.train.job import FEATURES, PROJECTION, UNET_GROUPS, UNET_WIDTHS, Job
from jobs.train.torch import timm_models


def build(job: Job) -> nn.Module:
    if job.task == "volume":
        if job.model != "small":
            raise ConfigError("only --model small can segment volumes")
        return _UNet(len(job.patch), job.channels, len(job.classes))
    if job.task == "segment":
        return _segmenter(job.model, len(job.classes))
    if job.task == "classify":
        return classifier(job.model, len(job.classes), job.size)
    encoder = classifier(job.model, FEATURES, job.size)
    return nn.Sequential(
        OrderedDict(encoder=encoder, relu=nn.ReLU(), head=nn.Linear(FEATURES, PROJECTION))
    )


def put_channels_last(model: nn.Module) -> None:
    """Lays the weights out channels-last, as a loader's batches are and tensor cores prefer."""
    is_3d = any(weight.ndim == 5 for weight in model.parameters())
    model.to(memory_format=torch.channels_last_3d if is_3d else torch.channels_last)


def classifier(name: str, classes: int, size: int) -> nn.Module:
    if name == "small":
        return _small(classes, size)
    if name.startswith(timm_models.PREFIX):
        network: nn.Module = timm_models.create(
            name, pretrained=False, size=size, num_classes=classes
        )
        return network
    from torchvision import models

    name = _known(name, models.list_models(module=models), "classifier")
    options: dict[str, int] = {}
    if name.startswith("vit_"):
        options["image_size"] = size
    elif name in ("googlenet", "inception_v3"):
        options["aux_logits"] = False  # DDP would wait for gradients of heads that the loss ignores
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return models.get_model(name, weights=None, num_classes=classes, **options)


def _segmenter(name: str, classes: int) -> nn.Module:
    if name == "small":
        layers = [*_block(3, 32, 5, 4), *_block(32, 64, 3, 2)]
        layers += [*_block(64, 96, dilation=2), *_block(96, 96, dilation=4)]
        return _AtInputSize(nn.Sequential(*layers, nn.Conv2d(96, classes, 1)))
    from torchvision import models

    name = _known(name, models.list_models(module=models.segmentation), "segmentation network")
    network = models.get_model(name, weights=None, weights_backbone=None, num_classes=classes)
    return _AtInputSize(network)


class _AtInputSize(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits = self.network(images)
        if isinstance(logits, dict):
            return torch.as_tensor(logits["out"])
        return nn.functional.interpolate(logits, images.shape[2:], mode="bilinear")


class _UNet(nn.Module):
    """A U-Net on B,D,H,W,C. It starts at half the resolution, which keeps a CPU step short."""

    def __init__(self, dim: int, channels: int, classes: int) -> None:
        super().__init__()
        convolution = nn.Conv3d if dim == 3 else nn.Conv2d

        def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            layer = convolution(inputs, outputs, 3, stride, 1, bias=False)
            return nn.Sequential(layer, nn.GroupNorm(UNET_GROUPS, outputs), nn.LeakyReLU(0.01))

        self.dim, widths = dim, UNET_WIDTHS
        self.down = nn.ModuleList(
            nn.Sequential(block(before, width, 2), block(width, width))
            for before, width in pairwise((channels, *widths))
        )
        self.up = nn.ModuleList(
            block(deep + width, width) for deep, width in pairwise(widths[::-1])
        )
        self.head = convolution(widths[0], classes, 1)

    def forward(self, volumes: torch.Tensor) -> torch.Tensor:
        images = (volumes if self.dim == 3 else volumes.flatten(0, 1)).movedim(-1, 1)
        features, skips = images, []
        for level in self.down:
            skips.append(features := level(features))
        for level, skip in zip(self.up, skips[-2::-1], strict=True):
            enlarged = nn.functional.interpolate(features, skip.shape[2:])
            features = level(torch.cat([enlarged, skip], 1))
        mode = "trilinear" if self.dim == 3 else "bilinear"
        logits = nn.functional.interpolate(self.head(features), images.shape[2:], mode=mode)
        return torch.as_tensor(logits).movedim(1, -1).reshape(*volumes.shape[:4], -1)


def _known(name: str, known: list[str], kind: str) -> str:
    if name.lower() not in known:
        hint = did_you_mean(name.lower(), ["small", *known])
        if hint and kind == "classifier":
            hint += " Pretrained classifiers are named timm/NAME"
        raise ConfigError(f"--model {name} is neither 'small' nor a torchvision {kind}{hint}")
    return name.lower()


def _block(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1
) -> list[nn.Module]:
    padding = dilation * (kernel - 1) // 2
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def _small(classes: int, size: int) -> nn.Module:
    # The first layer brings any size down to about 16×16, which keeps a CPU step short.
    stride = max(1, size // 16)
    network = nn.Sequential(
        *_block(3, 48, 2 * stride + 1, stride),
        nn.MaxPool2d(2, ceil_mode=True),
        *_block(48, 96),
        nn.MaxPool2d(2, ceil_mode=True),
        *_block(96, 128),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(128 * 2 * 2, classes),
    )
    return network.to(memory_format=torch.channels_last)
