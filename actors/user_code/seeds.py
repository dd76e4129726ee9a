"""Seeds the global generators for one sample, around code of the user's that may draw from them."""

import os
import random
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from actors.process import heartbeat
from actors.process.settings import ProcessSetting
from actors.user_code.generators import reseed

_ODD_STEP = 0xD1B54A32D192ED03
_LOOK_SECONDS = 0.2
_numpys_stand_in = np.random.MT19937(0)


def _torchs() -> Any:
    """Returns torch's CPU generator. `torch.manual_seed` is slow, and would seed the GPU too."""
    return getattr(sys.modules.get("torch"), "default_generator", None)


@ProcessSetting
def borrowed() -> Iterator[None]:
    """Restores the global generators on leaving. Enter it around many samples to do that once."""
    torchs, numpys = _torchs(), get_bit_generator()
    python_state = random.getstate()
    numpy_state = np.random.get_state(legacy=False)
    torch_state = torchs and torchs.get_state()
    set_bit_generator(_numpys_stand_in)
    yield
    random.setstate(python_state)
    set_bit_generator(numpys)
    if numpy_state["has_gauss"]:  # the spare of a pair of normal values, which a swap forgets
        np.random.set_state(numpy_state)
    if torchs:
        torchs.set_state(torch_state)


class _Turns:
    """Admits one thread at a time.

    Unlike a lock, it is taken back from a call that never returns.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._holder, self._beat = 0, heartbeat.Heartbeat()
        self._undoings: list[ExitStack] = []

    def begin(self, undoing: ExitStack) -> None:
        with self._changed:
            if self._undoings and self._holder != threading.get_ident():
                heartbeat.current().aside(self._wait)
            self._holder, self._beat = threading.get_ident(), heartbeat.current()
            self._undoings.append(undoing)

    def end(self, undoing: ExitStack) -> None:
        with self._changed:
            if undoing in self._undoings:
                self._undoings.remove(undoing)
                self._changed.notify_all()
                undoing.close()

    def _wait(self) -> None:
        while self._undoings:
            if self._beat.gives_way():
                self.end(self._undoings[-1])
            else:
                self._changed.wait(_LOOK_SECONDS)


_turns = _Turns()


@contextmanager
def seeded(key: int, own: Sequence[Any] = ()) -> Iterator[None]:
    """Seeds the global generators and `own` from a key, and restores them afterwards.

    The global ones are Python's, NumPy's and, if it is imported, torch's. `own` are those that
    `generators_in` finds. Other threads that enter wait.
    """
    _turns.begin(undoing := ExitStack())
    try:
        undoing.enter_context(borrowed)
        random.seed(key)
        # All three are Mersenne Twisters, so equal seeds would give them equal numbers.
        np.random.seed([key & 0xFFFFFFFF, key >> 32, 1])
        if torchs := _torchs():
            torchs.manual_seed(key ^ key >> 32)  # it reads only the lower half
        for number, generator in enumerate(own, 1):
            undoing.callback(reseed(generator, (key + number * _ODD_STEP) % 2**64))
        yield
    finally:
        _turns.end(undoing)
