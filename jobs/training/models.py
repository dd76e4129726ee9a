"""The networks that `--model` names."""

import difflib
import warnings

import torch
from torch import nn

from ingest import ConfigError


def build(name: str, classes: int, size: int) -> nn.Module:
    if name == "small":
        return _small(classes, size)
    from torchvision import models

    known = models.list_models(module=models)
    if name.lower() not in known:
        close = difflib.get_close_matches(name.lower(), ["small", *known])
        hint = f"; did you mean {' or '.join(close)}?" if close else ""
        raise ConfigError(f"--model {name} is neither 'small' nor a torchvision classifier{hint}")
    options: dict[str, int] = {}
    if name.lower().startswith("vit_"):
        options["image_size"] = size
    elif name.lower() in ("googlenet", "inception_v3"):
        options["aux_logits"] = False  # DDP would wait for gradients of heads that the loss ignores
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return models.get_model(name, weights=None, num_classes=classes, **options)


def check(name: str, classes: int, size: int, batch_size: int) -> None:
    """Fail now, and not in every trainer, if the network cannot take these batches."""
    try:
        # One image is enough to find a size that is too small; batch norm needs two.
        with torch.no_grad():
            build(name, classes, size)(torch.zeros(min(batch_size, 2), 3, size, size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise ConfigError(
            f"--model {name} cannot train with --size {size} and --batch-size {batch_size}: {error}"
        ) from None


def _small(classes: int, size: int) -> nn.Module:
    def block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

    # The first layer brings any size down to about 16×16, which keeps a CPU step short.
    stride = max(1, size // 16)
    network = nn.Sequential(
        *block(3, 48, 2 * stride + 1, stride),
        nn.MaxPool2d(2, ceil_mode=True),
        *block(48, 96),
        nn.MaxPool2d(2, ceil_mode=True),
        *block(96, 128),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(128 * 2 * 2, classes),
    )
    return network.to(memory_format=torch.channels_last)
