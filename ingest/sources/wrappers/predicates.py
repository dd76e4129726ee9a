"""A digest of what a user's function does, under which a filter's answers are kept."""

import hashlib
import io
import pickle
import sys
import sysconfig
import types
from typing import Any

from actors.generators import names_used_by
from ingest.errors import ConfigError

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def digest_of(predicate: object) -> str:
    stream = io.BytesIO()
    try:
        _Describer(stream).dump(predicate)
    except Exception as error:
        raise ConfigError(f"the filter cannot be sent to workers: {error}") from None
    return hashlib.sha256(stream.getvalue()).hexdigest()


def _is_the_users(thing: Any) -> bool:
    name = thing.__name__ if isinstance(thing, types.ModuleType) else thing.__module__
    if name in sys.builtin_module_names and name != "__main__":
        return False
    return not (getattr(sys.modules.get(name), "__file__", None) or "").startswith(_INSTALLED)


class _Describer(pickle.Pickler):
    """Writes what the user's functions do, where pickle writes their names. It is never loaded."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, types.CodeType):
            return tuple, ((thing.co_code, thing.co_consts, thing.co_names),)
        if isinstance(thing, types.ModuleType):
            return str, (thing.__name__,)
        if isinstance(thing, staticmethod | classmethod | property):
            return tuple, ((thing.fget if isinstance(thing, property) else thing.__func__,),)
        # What may lead back to the thing itself goes last, as its state.
        if isinstance(thing, types.FunctionType) and _is_the_users(thing):
            return _Stand, (), self._describe(thing)
        if isinstance(thing, type) and thing is not _Stand and _is_the_users(thing):
            members = {n: v for n, v in vars(thing).items() if n[:1] != "_" or callable(v)}
            return _Stand, (), (thing.__qualname__, thing.__bases__, members)
        return NotImplemented

    def _describe(self, function: types.FunctionType) -> tuple[Any, ...]:
        names = sorted(set(names_used_by(function.__code__)))
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        used += [cell.cell_contents for cell in function.__closure__ or ()]
        modules = [one for one in used if isinstance(one, types.ModuleType) and _is_the_users(one)]
        used += [vars(module)[name] for module in modules for name in names if name in vars(module)]
        return function.__code__, function.__defaults__, function.__kwdefaults__, used


class _Stand:
    """Stands for a function or a class in the description."""
