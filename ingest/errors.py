"""The errors that users catch."""

import pickle
from contextlib import suppress
from functools import cache
from typing import Any

from actors import blocks
from actors.blocks.failures import BadRecipe, BadSample
from actors.user_code import calls
from ingest.terminal import printable, printable_lines


class IngestError(Exception):
    """The base of every error that ingest raises.

    >>> try:
    ...     ingest.open("data/imagenet", split="nothing")
    ... except ingest.IngestError as error:
    ...     print(type(error).__name__)
    SourceError
    """

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class SourceError(IngestError):
    """The data cannot be listed or read.

    >>> ingest.open("nowhere")
    Traceback (most recent call last):
    ingest.errors.SourceError: cannot list ...nowhere: ...
    """


class SampleError(IngestError):
    """One sample is bad. `name` says which, and `reason` why.

    `traceback` is the text of one that the user's own code raised, or else empty.

    >>> try:
    ...     ingest.open([{"image": b"<html>"}])[0]
    ... except ingest.SampleError as error:
    ...     print(error.reason)
    it is not an image that can be decoded (it starts with b'<html>')
    """

    def __init__(self, name: str, reason: str, remedy: str = "") -> None:
        super().__init__(name, reason, remedy)
        self.name = name
        self.reason, _, self.traceback = reason.partition("\n")
        self._remedy = remedy

    def __str__(self) -> str:
        line = f"{self.name}: {self.reason}" + (f". {self._remedy}" if self._remedy else "")
        return printable_lines(f"{printable(line)}\n{self.traceback}".rstrip())


class ConfigError(IngestError):
    """The arguments do not fit each other, the data or a saved state.

    >>> ingest.Loader(source, recipe, batch_size=200)
    Traceback (most recent call last):
    ingest.errors.ConfigError: 123 samples do not fill one step of 200...
    """


class ClusterError(IngestError):
    """Ray cannot run the work.

    >>> try:
    ...     with ingest.Loader(source, recipe, batch_size=4) as loader:
    ...         batch = next(iter(loader))
    ... except ingest.ClusterError as error:
    ...     print("no room to decode:", error)
    """


def error_for(failure: blocks.Failure, name: str, remedy: str = "") -> IngestError:
    if failure["kind"] == BadSample.kind:
        return SampleError(name, failure["reason"], remedy)
    if failure["kind"] == BadRecipe.kind:
        return ConfigError(f"{name}: {failure['reason']}")
    return SourceError(
        f"cannot read {name}: {failure['reason']}. "
        "The data must stay in place, and be visible at the same path on every node"
    )


def advice_on_skipping(max_errors: int) -> str:
    """Returns the advice for a bad sample that cannot be skipped."""
    if not max_errors:
        return "Mend or remove it, or skip bad samples with max_errors="
    return f"This rank has already skipped max_errors={max_errors} bad samples"


def as_sample_error(error: Exception, name: str) -> SampleError:
    """Turns an exception from a dataset into a `SampleError` that also has its own type."""
    made = _rebuild(error, name, str(calls.failure("the dataset", error)))
    return made.with_traceback(error.__traceback__)


def _rebuild(error: Exception, name: str, reason: str, remedy: str = "") -> SampleError:
    made: Any = SampleError(name, reason, remedy)
    with suppress(TypeError):  # a type that allows no subclass
        original: type = type(error)
        fields, kind = vars(made), _with_type(original)
        made = kind.__new__(kind, *error.args)
        made.args = error.args
        if isinstance(error, OSError):
            made.errno, made.strerror, made.filename = error.errno, error.strerror, error.filename
        vars(made).update(vars(error), **fields, _original=error)
    return made


@cache
def _with_type(kind: type) -> Any:
    bases = (kind,) if issubclass(kind, SampleError) else (SampleError, kind)
    own = {"name": "", "reason": "", "__reduce__": _reduce, "__module__": kind.__module__}
    return type(kind.__name__, (SampleError,) if kind is Exception else bases, own)


def _reduce(error: Any) -> tuple[Any, ...]:
    """Pickles the error.

    An original that cannot be pickled travels as the nearest type that can.
    """
    fields = error.name, f"{error.reason}\n{error.traceback}", error._remedy
    with suppress(Exception):
        return _rebuild, (pickle.loads(pickle.dumps(error._original)), *fields)
    for kind in type(error._original).__mro__:
        with suppress(Exception):
            pickle.dumps(kind)
            break
    return _rebuild_from_type, (kind, *fields)


def _rebuild_from_type(kind: type[Exception], *fields: str) -> SampleError:
    return _rebuild(kind.__new__(kind), *fields)
