"""Finds and loads the compiled core. Without it, the same pixels come more slowly.

The build hook runs this file on its own, so it imports only the standard library.
"""

import ctypes
import hashlib
import os
from functools import cache
from pathlib import Path

VARIABLE = "INGEST_CORE"
SOURCES = Path(__file__).parent


def path() -> Path:
    """Returns the library's path.

    It is named after its sources, so a stale build is never loaded.
    """
    digest = hashlib.sha256()
    for source in sorted(SOURCES.rglob("*.[ch]")):
        digest.update(source.read_bytes())
    return SOURCES / f"libcore-{digest.hexdigest()[:12]}.so"


def load() -> ctypes.CDLL | None:
    """Calls into it release the GIL."""
    return None if why_not() else _opened()[0]


def why_not() -> str | None:
    """Returns the reason that there is no core, in words for the user."""
    return f"{VARIABLE}=0 turns it off" if os.environ.get(VARIABLE) == "0" else _opened()[1]


@cache
def _opened() -> tuple[ctypes.CDLL | None, str | None]:
    if not (library := path()).exists():
        return None, "it was not built: install ingest again where there is a C compiler"
    try:
        return ctypes.CDLL(str(library)), None
    except OSError as error:
        return None, f"it does not load: {error}"
