"""Batches as torch tensors."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ingest.batches import RawBatch
from ingest.errors import ConfigError
from ingest.frameworks.fields import erase_and_mix, sort_fields
from ingest.frameworks.numpy import NumpyFinisher
from ingest.recipes import Recipe
from ingest.runtime import ranks

if TYPE_CHECKING:
    from ingest.loader import Loader


class TorchView:
    """A loader's batches as tensors. It shares the loader's position, and is already sharded."""

    def __init__(
        self,
        loader: "Loader",
        device: torch.device | str | int | None,
        map: Callable[[dict[str, Any]], Any] | None,
    ) -> None:
        self._loader = loader
        self._device = None if device is None else _checked(device)
        self._map = map
        self._finish = NumpyFinisher(loader._recipe)
        self.dataset = loader.source
        self.batch_size = loader.batch_size
        self.sampler = _Sampler(loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._loader._iterate(self._convert)

    def set_epoch(self, epoch: int, *, step: int | None = None) -> None:
        self._loader.set_epoch(epoch, step=step)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)

    def _convert(self, raw: RawBatch) -> Any:
        # Not before now: a launcher assigns the GPU after set-up.
        if self._device is None or self._device == torch.device("cuda"):
            self._device = rank_device()
        if self._device.type == "cpu":
            fields = self._finish(raw)
        else:
            fields = finish_on(self._device, raw, self._loader._recipe)
        batch = {
            name: _send(value, self._device) if isinstance(value, np.ndarray) else value
            for name, value in fields.items()
        }
        return batch if self._map is None else self._map(batch)


class _Sampler:
    """For training loops that call `loader.sampler.set_epoch(epoch)`."""

    def __init__(self, loader: "Loader") -> None:
        self.set_epoch = loader.set_epoch


def rank_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if ranks.in_ray_train():
        import ray.train.torch

        return ray.train.torch.get_device()
    if local_rank := os.environ.get("LOCAL_RANK"):
        # Some launchers show each process only its own GPU.
        return torch.device("cuda", int(local_rank) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def finish_on(device: torch.device, raw: RawBatch, recipe: Recipe) -> dict[str, Any]:
    """Sends the narrow types, and converts there. Small fields stay on the host."""
    images, label_map, done = sort_fields(raw, recipe)
    for name, values in images.items():
        image = values.to(device) if isinstance(values, torch.Tensor) else _send(values, device)
        if recipe._normalize:
            coefficients = np.stack(recipe._normalize._coefficients(image.shape[3]))
            offset, scale = _send(coefficients, device)
            image = image.float().sub_(offset).mul_(scale)
        image[raw.blank_from :] = 0
        erase_and_mix(raw, recipe, image, done, partial(_send, device=device), _blend)
        # The memory stays channels-last, as cuDNN prefers.
        images[name] = image.movedim(-1, recipe._channel_axis)
    if label_map is not None:
        rule = recipe._label_maps
        narrow = label_map if label_map.dtype == np.uint8 else label_map.astype(np.int32)
        labels = _send(narrow, device).int().add_(rule.offset).to(getattr(torch, rule.dtype))
        labels[raw.blank_from :] = rule.ignore_index or 0
        done["label"] = labels
    return {**images, **done}


def _blend(images: torch.Tensor, share: float) -> None:
    mixed = images * share + images.roll(1, 0) * (1 - share)
    images.copy_(mixed if images.is_floating_point() else mixed.round_())


def _send(array: np.ndarray, device: torch.device) -> torch.Tensor:
    if device.type != "cuda":
        return torch.from_numpy(array if array.flags.writeable else array.copy()).to(device)
    # torch recycles pinned memory, but not before the copy out of it has finished.
    dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
    pinned = torch.empty(array.shape, dtype=dtype, pin_memory=True)
    pinned.numpy()[...] = array
    return pinned.to(device, non_blocking=True)


def _checked(device: torch.device | str | int) -> torch.device:
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"{device!r} is no torch device: {error}") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ConfigError(f"there is no {device}: torch sees {torch.cuda.device_count()} GPUs")
    return device
