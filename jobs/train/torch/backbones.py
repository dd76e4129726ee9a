"""A pretrained classifier from timm or torchvision, without its last layer or with a new one."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

import ingest
from ingest import ConfigError
from ingest.tools import read_file
from jobs.flags.values import did_you_mean
from jobs.train.torch import timm_models

UNTRAINED = "none"


@dataclass(frozen=True)
class Backbone:
    network: torch.nn.Module
    recipe: ingest.Recipe
    """The preprocessing that the network was trained with."""

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        for values in self.network.state_dict().values():
            digest.update(values.flatten().view(torch.uint8).numpy())
        return digest.hexdigest()


def load(name: str, weights: str | None, size: int | None) -> Backbone:
    """Loads a model. With `size`, the preprocessing is scaled to give images of that side."""
    torch.manual_seed(0)
    make = _from_timm if name.startswith("timm/") else _from_torchvision
    with _loading(name):
        backbone = make(name, weights, size)
    backbone.network.eval().requires_grad_(False)
    return backbone


def with_new_head(
    name: str, weights: str | None, classes: int, size: int | None, seed: int
) -> tuple[bytes, dict[str, Any]]:
    """Returns a timm model's weights to fine-tune, and its preprocessing."""
    torch.manual_seed(seed % 2**63)
    with _loading(name):
        network = timm_models.create(
            name, pretrained=weights is None, size=size, num_classes=classes
        )
        _load_weights(network, weights)
    torch.save(network.state_dict(), file := io.BytesIO())
    return file.getvalue(), timm_models.preprocessing(network, size)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"cannot load --model {name}: {error!s:.300}. Without a network, pass --weights FILE"
        ) from None


def width_of(network: torch.nn.Module, size: list[int], name: str) -> int:
    try:
        return int(network(torch.zeros(1, 3, *size)).numel())
    except (RuntimeError, AssertionError, ValueError) as error:
        raise ConfigError(f"--model {name} cannot take images of {size}: {error}") from None


def _from_timm(name: str, weights: str | None, size: int | None) -> Backbone:
    network = timm_models.create(name, pretrained=weights is None)
    _load_weights(network, weights)
    network.reset_classifier(0)
    return Backbone(network, ingest.recipes.pretrained(timm_models.preprocessing(network, size)))


def _from_torchvision(name: str, weights: str | None, size: int | None) -> Backbone:
    from torchvision import models

    known = name.removeprefix("torchvision/").lower()
    if known not in (classifiers := models.list_models(module=models)):
        raise _unknown(name, classifiers)
    usual = models.get_model_weights(known).DEFAULT
    network = models.get_model(known, weights=None if weights else usual)
    _load_weights(network, weights)
    if hasattr(network, "transform_input"):  # the published GoogLeNet and Inception expect it
        network.transform_input = weights != UNTRAINED
    heads = [n for n, layer in network.named_modules() if isinstance(layer, torch.nn.Linear)]
    if not heads:
        raise ConfigError(f"--model {name} does not end in a linear layer, so it has no features")
    network.set_submodule(heads[-1], torch.nn.Identity())
    preset = usual.transforms()
    if size:
        enlarged = round(size * preset.resize_size[0] / preset.crop_size[0])
        preset = usual.transforms(crop_size=size, resize_size=enlarged)
    return Backbone(network, ingest.recipes.pretrained(preset))


def _unknown(name: str, known: list[str]) -> ConfigError:
    hint = did_you_mean(name, known)
    return ConfigError(f"--model {name} is neither a torchvision classifier nor timm/NAME{hint}")


def _load_weights(network: torch.nn.Module, location: str | None) -> None:
    """Loads a file of weights, whose last layer may be for other classes, or missing."""
    if location in (None, UNTRAINED):
        return
    content = read_file("--weights", str(location))
    own = network.state_dict()
    try:
        if str(location).endswith(".safetensors"):
            from safetensors.torch import load as load_safetensors

            stored: Any = load_safetensors(content)
        else:
            stored = torch.load(io.BytesIO(content), "cpu", weights_only=True)
        fitting = {n: v for n, v in stored.items() if n in own and v.shape == own[n].shape}
    except Exception as error:
        raise ConfigError(f"--weights {location} is no plain state dict: {error!r:.200}") from None
    needed = [name for name in [*own][:-2] if not name.endswith(".num_batches_tracked")]
    if lacking := [name for name in needed if name not in fitting]:
        raise ConfigError(f"--weights {location} does not fit the model: it lacks {lacking[0]}")
    # A deeper model of the same family has all of this one's layers, and more in the same stages.
    stages = {name.partition(".")[0] for name in own} - {[*own][-1].partition(".")[0]}
    unused = (name for name in map(str, stored) if name not in own and name.endswith(".weight"))
    if extra := [name for name in unused if name.partition(".")[0] in stages]:
        raise ConfigError(f"--weights {location} is of a larger model: it also has {extra[0]}")
    network.load_state_dict(fitting, strict=False)


def embedder(network: torch.nn.Module, device: str) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Returns the model of a `Predictor` that gives each image's features and label."""
    network = network.to(device)

    @torch.no_grad()
    def embed(batch: dict[str, Any]) -> dict[str, Any]:
        if device == "cpu":
            torch.set_num_threads(1)  # sums then have one order, on any machine
        else:
            torch.backends.cudnn.allow_tf32 = False
        features = network(batch["image"]).flatten(1).float().cpu().numpy()
        return {"feature": features, **{n: batch[n] for n in ("label",) if n in batch}}

    return embed
