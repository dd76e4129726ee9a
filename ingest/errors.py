"""The errors that users catch."""

from actors import blocks
from actors.failures import BadRecipe, BadSample


class IngestError(Exception):
    """The base of every error that ingest raises."""


class SourceError(IngestError):
    """The data cannot be listed or read."""


class SampleError(IngestError):
    """One sample is bad. `name` says which, and `reason` why.

    `traceback` is the text of one that the user's own code raised, or else empty.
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
    """The arguments do not fit each other, the data or a saved state."""


class ClusterError(IngestError):
    """Ray cannot run the work."""


def error_for(failure: blocks.Failure, name: str, remedy: str = "") -> IngestError:
    if failure["kind"] == BadSample.kind:
        return SampleError(name, failure["reason"], remedy)
    if failure["kind"] == BadRecipe.kind:
        return ConfigError(f"{name}: {failure['reason']}")
    return SourceError(
        f"cannot read {name}: {failure['reason']}. "
        "The data must stay in place, and be visible at the same path on every node"
    )
