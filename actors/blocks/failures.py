"""Why a row has no pixels. Failures travel in a block's columns, not as Ray exceptions."""

MAX_PIXELS = 200_000_000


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


class Postponed(RowFailure):
    """The rows before it have filled the block, so the rank asks for it again."""

    kind = "postponed"


class BackendBroken(Exception):
    """No row can be made: the device or its library fails on a known good image."""

    remedy = "Pool('cpu') works on any machine"


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise BadSample(
            f"{width}×{height} pixels is over the limit of {MAX_PIXELS // 10**6} megapixels"
        )
    if not height or not width:
        raise BadSample(f"its header gives the size {width}×{height}")
