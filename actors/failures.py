"""Why a row has no pixels. Failures travel in a block's columns, not as Ray exceptions."""


class RowFailure(Exception):
    """Ends the work on one row; `kind` tells the rank which error to raise for it."""

    kind: str


class BadSample(RowFailure):
    kind = "sample"


class Unreadable(RowFailure):
    """Storage failed, which says nothing about the sample."""

    kind = "storage"


class BadRecipe(RowFailure):
    kind = "recipe"


class BackendBroken(Exception):
    """No row can be made: the device or its library fails on a known good image."""
