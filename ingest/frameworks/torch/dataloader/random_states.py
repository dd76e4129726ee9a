"""Reads and sets the states of Python's, NumPy's and torch's random generators."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from actors.user_code.generators import generators_in, reseed
from actors.user_code.seeds import seeded
from ingest.frameworks.torch.dataloader import plain_data
from ingest.order import hashing

GLOBALS: list[Any] = [random.random.__self__, np.random.random.__self__, torch.default_generator]  # type: ignore[attr-defined]
TORCH = 2
"""The place of torch's generator in `GLOBALS`."""
States = dict[int, bytes]
"""Generators' states, by their place in a list that starts with `GLOBALS`."""
_TWISTER_WORDS = 624


def generators_of(code: Any, without: Any = None) -> list[Any]:
    """Returns the global generators, and then those that `code` holds outside of `without`."""
    found = generators_in(code, without)
    return [*GLOBALS, *(own for own in found if not any(own is shared for shared in GLOBALS))]


def get(generator: Any) -> bytes:
    """Returns its state in a form that is quick to compare. `encode` gives the form to save."""
    if isinstance(generator, torch.Generator):
        return pickle.dumps(generator.get_state().numpy().tobytes())
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(generator.bit_generator.state)


def put(generator: Any, state: bytes) -> None:
    value = pickle.loads(state)
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(value), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(value)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(value)
    else:
        generator.bit_generator.state = value


def encode(state: bytes) -> Any:
    return plain_data.encode(pickle.loads(state))


def decode(data: Any) -> bytes:
    return pickle.dumps(plain_data.decode(data))


def seeded_states(generators: list[Any], key: int) -> States:
    """Returns the states that this key would give the generators, and leaves them unchanged."""
    states = {}
    for place, generator in enumerate(generators):
        undo = reseed(generator, hashing.key(key, place))
        states[place] = get(generator)
        undo()
    return states


@contextmanager
def restoring(own: list[Any]) -> Iterator[None]:
    """Restores the global generators and `own` on leaving. Other threads that enter wait."""
    initial = torch.initial_seed()
    with seeded(0, own):
        torch.default_generator.manual_seed(initial)
        yield


def seed_all(key: int, own: list[Any]) -> None:
    """Seeds the global generators and `own` from a 64-bit key, quickly enough for each sample."""
    random.seed(key)
    # Both read 32 bits, and would give equal numbers for equal ones.
    np.random.seed(key >> 32)
    # Datasets read the worker's seed from `torch.initial_seed()`, which is its state's first word.
    initial = torch.default_generator.initial_seed()
    state = torch.default_generator.manual_seed(key).get_state()
    state.numpy().view(np.uint64)[0] = initial
    torch.default_generator.set_state(state)
    for place, generator in enumerate(own):
        reseed(generator, hashing.key(key, place))


def was_just_seeded(generator: Any) -> bool:
    """Whether this one of `GLOBALS` has drawn nothing since it was last seeded."""
    if isinstance(generator, torch.Generator):
        return get(generator) == get(torch.Generator().manual_seed(generator.initial_seed()))
    if isinstance(generator, random.Random):
        return generator.getstate()[1][-1] == _TWISTER_WORDS
    return generator.get_state(legacy=False)["state"].get("pos") == _TWISTER_WORDS


@contextmanager
def swapped(generators: list[Any], states: States) -> Iterator[None]:
    """Lets the generators go on from `states`, which it updates, and then restores them."""
    before = {place: get(generators[place]) for place in states}
    for place, state in states.items():
        put(generators[place], state)
    try:
        yield
    finally:
        for place, state in before.items():
            states[place] = get(generators[place])
            put(generators[place], state)
