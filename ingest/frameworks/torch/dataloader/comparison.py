"""Refuses a dataset that behaves differently on a cluster than in the script's process.

A cluster's worker imports the script's modules anew, so it lacks what the script set in them.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from PIL import Image

from actors.user_code.generators import names_used_by, reachable
from actors.user_code.modules import is_installed
from ingest.errors import ConfigError
from ingest.frameworks.torch.dataloader.fetching import Fetcher, FetchTask
from ingest.frameworks.torch.dataloader.plain_data import SCALARS

_SHORT, _DEEPEST = 100, 3
_REMEDY = (
    "Keep such settings in the dataset's attributes or set them in worker_init_fn, or run it on "
    "this machine, without pool= and RAY_ADDRESS"
)


class Observation(NamedTuple):
    settings: dict[str, Any]
    batch: dict[str, Any] | str
    """The batch's values by their path, or the text of the error."""


def observe(fetcher: Any, task: FetchTask | None, workers: int) -> Observation:
    """Becomes worker 0, and makes one batch: that of `task`, or a stream's first."""
    fetcher = replace(fetcher, saved={}, **({} if task is None else {"pool": None}))
    fetcher.set_up_worker(0, workers)
    settings = dict(_settings((fetcher.dataset, fetcher.collate)))
    try:
        fetched = next(iter(fetcher)) if task is None else fetcher[task]
        if fetched.failures and not fetched.has_batch:
            raise fetched.failures[0]
        batch = cloudpickle.loads(cloudpickle.dumps(fetched.batch))
        return Observation(settings, dict(_leaves(batch, "batch")))
    except Exception as error:
        return Observation(settings, str(error).partition("\n")[0])


def check(
    fetcher: Fetcher, task: FetchTask | None, workers: int, on_cluster: Callable[[], Observation]
) -> None:
    """Raises `ConfigError` if the cluster's first batch differs from that of a forked worker.

    It forks two workers here, and ignores whatever differs between those two.
    """
    probe = _Probe(fetcher, task, workers)
    options = {"multiprocessing_context": "fork", "generator": torch.Generator()}
    loader: Any = torch.utils.data.DataLoader
    here, again = (
        cloudpickle.loads(data)
        for _ in range(2)
        for data in loader(probe, None, num_workers=1, collate_fn=bytes, **options)
    )
    there = on_cluster()
    for name, value in here.settings.items():
        theirs = there.settings.get(name, value)
        if repr(again.settings.get(name)) == repr(value) != repr(theirs):
            raise ConfigError(
                f"the dataset would behave differently on the cluster: {name} is {value!r} in this "
                f"process, but {theirs!r} where its module is imported anew. {_REMEDY}"
            )
    if isinstance(here.batch, str) or isinstance(again.batch, str):
        return  # the epoch will raise the error, or skip the sample
    if isinstance(there.batch, str):
        raise ConfigError(
            f"the dataset works in this process, but fails on the cluster: {there.batch}. Its "
            f"files must be at the same paths on every node. {_REMEDY}"
        )
    for path, value in here.batch.items():
        if _are_close(value, again.batch.get(path)) and not _are_close(
            value, there.batch.get(path)
        ):
            raise ConfigError(
                f"the dataset behaves differently on the cluster: with the same seeds, {path} is "
                f"{_brief(value)} in this process, but {_brief(there.batch.get(path))} there. It "
                f"depends on something that the script set in a module or the environment. "
                + _REMEDY
            )


class _Probe(NamedTuple):
    fetcher: Fetcher
    task: FetchTask | None
    workers: int

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: Any) -> bytes:  # type: ignore[override]
        return bytes(cloudpickle.dumps(observe(self.fetcher, self.task, self.workers)))


def _settings(code: Any) -> Iterator[tuple[str, Any]]:
    """Yields the scalars that the user's functions and classes can read from their modules."""
    values = [*reachable(code)]
    functions = [one for one in values if isinstance(one, FunctionType) and _is_users(one)]
    used = {name for function in functions for name in names_used_by(function.__code__)}
    for function in functions:
        for name in {*names_used_by(function.__code__)} & function.__globals__.keys():
            yield from _scalars(f"{function.__module__}.{name}", function.__globals__[name], used)
    for kind in (one for one in values if isinstance(one, type) and _is_users(one)):
        yield from _scalars(f"{kind.__module__}.{kind.__qualname__}", kind, used)


def _is_users(value: Any) -> bool:
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    file = getattr(module, "__file__", None)
    name = getattr(module, "__name__", "").partition(".")[0]
    return bool(file and not is_installed(file)) and name not in ("actors", "ingest", "__main__")


def _scalars(path: str, value: Any, used: set[str], depth: int = 0) -> Iterator[tuple[str, Any]]:
    parts: Any = ()
    if type(value) in SCALARS:
        # None may stand for a file that is opened on first use, and code may lie in another folder.
        if value is not None and not (isinstance(value, str) and os.path.isabs(value)):
            yield path, value
    elif isinstance(value, dict | list | tuple):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        parts = ((f"[{key!r}]", part) for key, part in pairs) if len(value) <= _SHORT else ()
    elif not isinstance(value, ModuleType | type) or _is_users(value):
        attributes = getattr(value, "__dict__", {}).items()
        parts = ((f".{name}", part) for name, part in attributes if name in used and name[0] != "_")
    for step, part in parts if depth < _DEEPEST else ():
        yield from _scalars(path + step, part, used, depth + 1)


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(part, f"{path}[{key!r}]")
    elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
        yield path, (value.float() if value.is_floating_point() else value).numpy(force=True)
    elif isinstance(value, (np.ndarray, Image.Image, bytes, *SCALARS)):
        yield path, np.asarray(value)


def _are_close(one: np.ndarray, other: np.ndarray | None) -> bool:
    if other is None or one.shape != other.shape:
        return False
    if one.dtype.kind == other.dtype.kind == "f":  # processors round differently
        return bool(np.allclose(one, other, 1e-3, 1e-3, equal_nan=True))
    return one.dtype.hasobject or bool(np.array_equal(one, other))


def _brief(value: np.ndarray | None) -> str:
    if value is None:
        return "missing"
    return f"{value.ravel()[:3].tolist()!r:.80}… of shape {value.shape}"
