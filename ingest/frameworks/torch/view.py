"""Batches as torch tensors."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ingest.errors import ConfigError
from ingest.frameworks.torch.arrays import HostLibrary, TorchLibrary
from ingest.pipeline.finish import Finisher
from ingest.runtime.devices import rank_device

if TYPE_CHECKING:
    from ingest.loader.stepper import Stepper


class TorchView:
    """A loader's batches as tensors. It shares the loader's position, and is already sharded."""

    def __init__(
        self,
        stepper: "Stepper",
        device: torch.device | str | int | None,
        map: Callable[[dict[str, Any]], Any] | None,
    ) -> None:
        self._stepper = stepper
        self._device = None if device is None else _checked(device)
        self._map = map
        self.dataset = stepper.source
        self.batch_size = stepper.batching.batch_size
        self.sampler = _Sampler(stepper)

    def __len__(self) -> int:
        return self._stepper.steps

    def __iter__(self) -> Iterator[Any]:
        self._stepper.destination = str(self._library.device)
        if self._library.device.type == "cpu":
            yield from self._stepper.iterate(self._convert, self._finish)
        else:  # on the caller's own stream
            yield from self._stepper.iterate(lambda raw: self._convert(self._finish(raw)))

    def set_epoch(self, epoch: int, *, step: int | None = None) -> None:
        self._stepper.set_epoch(epoch, step=step)

    def state_dict(self) -> dict[str, Any]:
        return self._stepper.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stepper.load_state_dict(state)

    @cached_property
    def _library(self) -> TorchLibrary:
        # Not before the first batch: a launcher assigns the GPU after set-up.
        if self._device is None or self._device == torch.device("cuda"):
            return TorchLibrary(rank_device())
        return TorchLibrary(self._device)

    @cached_property
    def _finish(self) -> Finisher:
        is_host = self._library.device.type == "cpu"
        return self._stepper.pipeline.finisher(HostLibrary() if is_host else self._library)

    def _convert(self, finished: dict[str, Any]) -> Any:
        batch = {name: self._sent(value) for name, value in finished.items()}
        return batch if self._map is None else self._map(batch)

    def _sent(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._library.send(v) if isinstance(v, np.ndarray) else v for v in value]
        return self._library.send(value) if isinstance(value, np.ndarray) else value


class _Sampler:
    """A stand-in for training loops that call `loader.sampler.set_epoch(epoch)`."""

    def __init__(self, stepper: "Stepper") -> None:
        self.set_epoch = stepper.set_epoch


def _checked(device: torch.device | str | int) -> torch.device:
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"{device!r} is no torch device: {error}") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ConfigError(f"there is no {device}: torch sees {torch.cuda.device_count()} GPUs")
    return device
