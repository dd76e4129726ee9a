"""Makes a worker that outlives a loader import the user's modules anew after an edit.

A function of a module travels by its name, and a worker imports each module only once.
"""

import importlib
import linecache
import os
import site
import sys
import sysconfig
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_OURS = "actors", "ingest", "jobs", "__main__"
_started = time.time_ns()
_stamps: dict[str, int] = {}
_shipments: set[bytes] = set()


def is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED)


class ModuleReloader:
    """Reloads the user's edited modules when it is unpickled.

    Pickle it ahead of the user's code.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _refresh, (_started, uuid.uuid4().bytes)


def _refresh(sender: int, shipment: bytes) -> ModuleReloader:
    """Reloads edited modules, but once for each shipment, so a running loader sees no edit."""
    if sender == _started or shipment in _shipments:
        return ModuleReloader()
    _shipments.add(shipment)
    files, edited = users_files(), set()
    for name, file in files.items():
        with suppress(OSError):
            stamp = os.stat(file).st_mtime_ns
            if stamp != _stamps[file] if file in _stamps else stamp > _started:
                edited.add(_root(name, file))
            _stamps[file] = stamp
    # With its neighbours, which may have imported names from it.
    for name, file in files.items():
        if edited and _root(name, file) in edited:
            del sys.modules[name]
    if edited:
        importlib.invalidate_caches()
        linecache.checkcache()
    return ModuleReloader()


def users_files() -> dict[str, str]:
    files = {n: getattr(m, "__dict__", {}).get("__file__") for n, m in sys.modules.copy().items()}
    return {
        name: file
        for name, file in files.items()
        if isinstance(file, str) and file.endswith(".py") and not is_installed(file)
        if name.partition(".")[0] not in _OURS
    }


def _root(name: str, file: str) -> Path:
    """Returns the entry of `sys.path` from which the module came."""
    parents = Path(file).absolute().parents
    return parents[min(name.count(".") + file.endswith("__init__.py"), len(parents) - 1)]
