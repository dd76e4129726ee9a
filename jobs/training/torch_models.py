"""The torch networks that `--model` names."""

import difflib
import warnings
from collections import OrderedDict

import torch
from torch import nn

from ingest import ConfigError
from jobs.training.job import FEATURES, PROJECTION, Job


def build(job: Job) -> nn.Module:
    if job.task == "segment":
        return _segmenter(job.model, len(job.classes))
    if job.task == "classify":
        return _classifier(job.model, len(job.classes), job.size)
    encoder = _classifier(job.model, FEATURES, job.size)
    return nn.Sequential(
        OrderedDict(encoder=encoder, relu=nn.ReLU(), head=nn.Linear(FEATURES, PROJECTION))
    )


def _classifier(name: str, classes: int, size: int) -> nn.Module:
    if name == "small":
        return _small(classes, size)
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


def _known(name: str, known: list[str], kind: str) -> str:
    if name.lower() not in known:
        close = difflib.get_close_matches(name.lower(), ["small", *known])
        hint = f"; did you mean {' or '.join(close)}?" if close else ""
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
