"""Puts a faster function in front of a library's own, once the two have agreed on examples."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

from actors.deferred import usage
from actors.deferred.kernels import Declined

Function = Callable[..., Any]
Check = Callable[[Function, Function], bool]
"""Whether the faster function and the original give the same."""

# Arguments that the faster function cannot use are left to the original, which names the fault.
_REFUSALS = Declined, TypeError, ValueError, OverflowError, struct.error
_is_paused = ContextVar("is_paused", default=False)


def in_front_of(original: Function, faster: Function, check: Check | None = None) -> Function:
    """Makes a function that tries `faster` first. The check runs at the first call."""
    agrees = None if check else True

    @wraps(original)
    def patched(*arguments: Any, **keywords: Any) -> Any:
        nonlocal agrees
        if not _is_paused.get():
            if agrees is None and check:
                agrees = _passes(check, faster, original)
            if agrees:
                try:
                    return faster(*arguments, **keywords)
                except _REFUSALS:
                    pass
            else:
                usage.note_step(f"{original.__name__}, which this version rounds another way")
        return original(*arguments, **keywords)

    return patched


def patch(owner: Any, name: str, faster: Function, check: Check | None = None) -> None:
    """Replaces a function of a class or module, unless the script has put its own there."""
    if is_original(owner, name):
        setattr(owner, name, in_front_of(getattr(owner, name), faster, check))


def is_original(owner: Any, name: str) -> bool:
    """Whether this function was defined in the module of the class or module that holds it."""
    home = getattr(getattr(owner, name, None), "__globals__", {}).get("__name__")
    return bool(home == (owner.__module__ if isinstance(owner, type) else owner.__name__))


@contextmanager
def paused() -> Iterator[None]:
    """Makes this thread run only the original functions, until the context ends."""
    before = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(before)


def _passes(check: Check, faster: Function, original: Function) -> bool:
    with paused(), usage.uncounted():
        try:
            return check(faster, original)
        except Exception:  # the library has changed
            return False
