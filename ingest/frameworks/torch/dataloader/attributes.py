"""Saves and restores what a sampler or an iterable dataset has changed in itself."""

import copy
import inspect
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import xxhash

from ingest.frameworks.torch.dataloader import plain_data, random_states
from ingest.frameworks.torch.dataloader.plain_data import SCALARS

Changes = dict[str, list[Any]]
"""For each changed attribute's path, the digest of its first value and its value now.

Under a sampler's own path lies its `state_dict`.
"""
_MOST_NESTED, _LONGEST_LIST = 6, 100


def has_state(value: Any) -> bool:
    """Whether it has `state_dict()` and `load_state_dict(state)`, as torchdata defines them."""
    if isinstance(value, torch.nn.Module) or not hasattr(value, "load_state_dict"):
        return False
    try:
        inspect.signature(value.state_dict).bind()
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def nested(root: Any, without: Any = None) -> Iterator[tuple[str, Any]]:
    """Yields the object and the samplers or streams that it wraps, each with its path."""
    waiting = deque([(type(root).__name__, root)])
    seen = {id(without)}
    while waiting:
        path, value = waiting.popleft()
        if id(value) in seen or path.count(".") > _MOST_NESTED or not _is_holder(value):
            continue
        seen.add(id(value))
        yield path, value
        for name, part in vars(value).items():
            if isinstance(part, list | tuple) and len(part) <= _LONGEST_LIST:
                waiting += ((f"{path}.{name}[{at}]", one) for at, one in enumerate(part))
            else:
                waiting.append((f"{path}.{name}", part))


class _First(NamedTuple):
    digests: dict[str, str]
    scalars: dict[str, Any]


class Baseline:
    """Remembers attributes and generators as they were first seen.

    A script that resumes builds them alike, so a state holds only what has changed since.
    """

    def __init__(self, without: Any = None, *, is_for_stream: bool = False) -> None:
        """Starts a baseline that does not look into `without`.

        For a stream, only scalars and lists of them count, since the rest may be samples.
        """
        self._without, self._is_for_stream = without, is_for_stream
        self._holders: list[tuple[Any, _First]] = []
        self._generators: list[tuple[Any, str]] = []
        self._globals = [*map(_digest_of_state, random_states.GLOBALS)]

    def changes(self, root: Any) -> Changes:
        found: Changes = {}
        for path, holder, first in self._walk(root):
            if not self._is_for_stream and has_state(holder):
                found[path] = [None, plain_data.encode(holder.state_dict())]
            for name, digest in self._digests(holder).items():
                if digest != (origin := first.digests.get(name)):
                    found[f"{path}.{name}"] = [origin, plain_data.encode(vars(holder)[name])]
        return found

    def restore(self, root: Any, changes: Changes, *, rewinds: bool = True) -> None:
        """Applies the changes. Scalars that were changed here are reset only if `rewinds`."""
        for path, holder, first in self._walk(root):
            now = _scalars(holder)
            if path in changes and has_state(holder):
                holder.load_state_dict(plain_data.decode(changes[path][1]))
                # Otherwise it would skip entries, which the loader does.
                vars(holder).update(now)
            if rewinds:
                vars(holder).update(first.scalars)
            _assign(holder, path, changes)
            if not rewinds:
                was = first.scalars
                vars(holder).update({n: v for n, v in now.items() if n in was and was[n] != v})

    def before(self, root: Any, changes: Changes) -> Changes:
        """Returns the changes that undo these, for attributes that have their first value."""
        return {
            f"{path}.{name}": [digest, plain_data.encode(vars(holder)[name])]
            for path, holder, first in self._walk(root)
            for name, digest in self._digests(holder).items()
            if f"{path}.{name}" in changes and digest == first.digests.get(name)
        }

    def catch_up(self, root: Any, changes: Changes) -> None:
        """Applies those changes that running the sampler again has not brought about."""
        now = self.changes(root)
        missing = {
            path: one for path, one in changes.items() if now.get(path, [None])[1:] != one[1:]
        }
        for path, holder, _ in self._walk(root):
            _assign(holder, path, missing)

    def shared(self, root: Any, changes: Changes) -> Changes:
        """Returns those of another rank's changes that began from the same value as here."""
        ours = {
            f"{path}.{name}": digest
            for path, _, first in self._walk(root)
            for name, digest in first.digests.items()
        }
        return {path: change for path, change in changes.items() if change[0] == ours.get(path, "")}

    def origins(self, generators: list[Any]) -> list[str]:
        """Returns a text for each generator, which ranks share if they seeded it alike."""
        known = {id(generator): digest for generator, digest in self._generators}
        own = generators[len(self._globals) :]
        self._generators = [(one, known.get(id(one)) or _digest_of_state(one)) for one in own]
        found = [*self._globals, *(digest for _, digest in self._generators)]
        found[random_states.TORCH] = str(torch.initial_seed())
        return [f"{type(one).__module__} {at}" for one, at in zip(generators, found, strict=True)]

    def note(self, root: Any) -> None:
        """Remembers the objects that have not been seen yet."""
        self._walk(root)

    def _walk(self, root: Any) -> list[tuple[str, Any, _First]]:
        known = {id(holder): first for holder, first in self._holders}
        found = [
            (path, one, known.get(id(one)) or _First(self._digests(one), _scalars(one)))
            for path, one in nested(root, self._without)
        ]
        self._holders = [(holder, first) for _, holder, first in found]
        return found

    def _digests(self, holder: Any) -> dict[str, str]:
        return {
            name: digest
            for name, value in vars(holder).items()
            if value is not self._without or value is None
            if not self._is_for_stream or _is_flat(value)
            if (digest := plain_data.digest(value))
        }


def _is_holder(value: Any) -> bool:
    """Whether it is an iterable object, or holds one that it calls a sampler."""
    if isinstance(value, torch.nn.Module | torch.Tensor | Mapping | type):
        return False
    parts = getattr(value, "__dict__", None)
    if not isinstance(parts, dict):
        return False
    samplers = (part for name, part in parts.items() if "sampler" in name)
    return any(isinstance(one, Iterable) and not isinstance(one, str) for one in (value, *samplers))


def _digest_of_state(generator: Any) -> str:
    return xxhash.xxh3_64_hexdigest(random_states.get(generator))


def _scalars(holder: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(holder).items() if type(value) in SCALARS}


def _is_flat(value: Any) -> bool:
    return type(value[0] if type(value) is list and value else value) in SCALARS


def _assign(holder: Any, path: str, changes: Changes) -> None:
    for attribute, (_, data) in changes.items():
        owner, _, name = attribute.rpartition(".")
        if owner == path:
            vars(holder)[name] = _like(vars(holder).get(name), plain_data.decode(data))


def _like(old: Any, new: Any) -> Any:
    """Returns the new value, with the old one's default factory or maximum length."""
    if isinstance(old, deque) and isinstance(new, deque):
        return deque(new, old.maxlen)
    if isinstance(old, dict) and isinstance(new, dict):
        (old := copy.copy(old)).clear()
        old.update(new)
        return old
    return new
