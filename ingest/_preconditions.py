"""Says in a sentence why ingest cannot be imported here, before another import fails obscurely."""

import sys
from importlib.util import find_spec
from pathlib import Path

if sys.platform not in ("linux", "darwin"):
    raise ImportError(f"ingest needs Linux, and this is {sys.platform}; on Windows, use WSL 2")

# `actors` is a common name, so make sure that the one Python finds is ours.
_spec = find_spec("actors")
_ours = Path(__file__).parent.parent / "actors" / "__init__.py"
if _spec and _spec.origin and Path(_spec.origin).resolve() != _ours.resolve():
    raise ImportError(
        f"your module {_spec.origin} shadows the `actors` package that ingest installs "
        f"({_ours.parent}); rename yours, or move it into a package"
    )
