"""Seeds the global generators for one sample, around code of the user's that may draw from them."""

import random
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from actors import trails
from actors.generators import reseed
from actors.process_settings import ProcessSetting

_ODD_STEP = 0xD1B54A32D192ED03
_one_sample_at_a_time = threading.RLock()
_numpys_stand_in = np.random.MT19937(0)


def _torchs() -> Any:
    """Only the CPU's: `torch.manual_seed` is slow, and would seed the trainer's GPU too."""
    return getattr(sys.modules.get("torch"), "default_generator", None)


@ProcessSetting
def borrowed() -> Iterator[None]:
    """Gives the generators back as they were. Around many samples, it saves each that work."""
    torchs, numpys = _torchs(), get_bit_generator()
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    torch_state = torchs and torchs.get_state()
    set_bit_generator(_numpys_stand_in)
    yield
    random.setstate(python_state)
    set_bit_generator(numpys)
    if numpy_state["has_gauss"]:  # the spare of a pair of normal values, which a swap forgets
        np.random.set_state(numpy_state)
    if torchs:
        torchs.set_state(torch_state)


@contextmanager
def seeded(key: int, own: Sequence[Any] = ()) -> Iterator[None]:
    """Python's, NumPy's and, if it is imported, torch's generator start from this 64-bit key.

    So do the user's `own`, which `generators_in` finds. Other threads that enter wait.
    """
    with ExitStack() as undoing:
        if not _one_sample_at_a_time.acquire(blocking=False):
            trails.current().aside(_one_sample_at_a_time.acquire)
        undoing.callback(_one_sample_at_a_time.release)
        undoing.enter_context(borrowed)
        random.seed(key)
        # All three are Mersenne Twisters, so equal seeds would give them equal numbers.
        np.random.seed([key & 0xFFFFFFFF, key >> 32, 1])
        if torchs := _torchs():
            torchs.manual_seed(key ^ key >> 32)  # it reads only the lower half
        for number, generator in enumerate(own, 1):
            undoing.callback(reseed(generator, (key + number * _ODD_STEP) % 2**64))
        yield
