"""The errors that users catch."""

from actors import blocks
from actors.failures import BadRecipe, BadSample


class IngestError(Exception):
    """The base of every error that ingest raises.

    >>> try:
    ...     ingest.open("data/imagenet", split="nothing")
    ... except ingest.IngestError as error:
    ...     print(type(error).__name__)
    SourceError
    """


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
        return f"{line}\n{self.traceback}".rstrip()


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
