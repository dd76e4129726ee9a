"""Finds and loads the compiled core. Without it, pixels come slower, and round differently.

The build hook runs this file on its own, so it imports only the standard library.
"""

import ctypes
import hashlib
import os
import socket
from functools import cache
from pathlib import Path

VARIABLE = "INGEST_CORE"
SOURCES = Path(__file__).parent


class MixedClusterError(RuntimeError):
    """Only some nodes have the core."""


def path() -> Path:
    """Returns the library's path.

    It is named after its sources, so a stale build is never loaded.
    """
    digest = hashlib.sha256()
    for source in sorted(SOURCES.rglob("*.[ch]")):
        digest.update(source.read_bytes())
    return SOURCES / f"libcore-{digest.hexdigest()[:12]}.so"


def load() -> ctypes.CDLL | None:
    """Returns the library, or None if there is none. Calls into it release the GIL."""
    return None if why_not() else _opened()[0]


def why_not() -> str | None:
    """Returns the reason that there is no core, in words for the user."""
    return f"{VARIABLE}=0 turns it off" if os.environ.get(VARIABLE) == "0" else _opened()[1]


def check_same_as_trainer(why_trainer_has_none: str | None) -> None:
    """Raises `MixedClusterError` if only one of this worker and the trainer has the core."""
    if bool(why_not()) == bool(why_trainer_has_none):
        return
    sides = "the trainer's process", f"the worker on {socket.gethostname()}"
    has, lacks = sides if why_not() else sides[::-1]
    raise MixedClusterError(
        f"{has} has the compiled core, but {lacks} does not ({why_not() or why_trainer_has_none}), "
        "so pixels would depend on who makes them. Install it on every node, "
        f"or set {VARIABLE}=0 on every node"
    )


@cache
def _opened() -> tuple[ctypes.CDLL | None, str | None]:
    if not (library := path()).exists():
        return None, "it was not built: install ingest again where there is a C compiler"
    try:
        return ctypes.CDLL(str(library)), None
    except OSError as error:
        return None, f"it does not load: {error}"
