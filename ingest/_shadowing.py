"""`actors` is a common name, so make sure that the one Python finds is ours."""

from importlib.util import find_spec
from pathlib import Path

_spec = find_spec("actors")
_ours = Path(__file__).parent.parent / "actors" / "__init__.py"
if _spec and _spec.origin and Path(_spec.origin).resolve() != _ours.resolve():
    raise ImportError(
        f"your module {_spec.origin} shadows the `actors` package that ingest installs "
        f"({_ours.parent}); rename yours, or move it into a package"
    )
