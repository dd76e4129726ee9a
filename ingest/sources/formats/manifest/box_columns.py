"""The names that tables give to the numbers of a box."""

import re
from collections.abc import Collection

from ingest.sources.labels import columns

OBJECTS = "objects"
SHAPE = re.compile(
    r"(\b|_)x(\d|_?m..|_?cent..)?$|box|polygon|point|segment|rle|pixels", re.IGNORECASE
)
"""Names of columns that hold places in the image, in whichever form."""
_CORNERS = "xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1", "left top right bottom"
_STARTS = {"x y": "xywh", "xmin ymin": "xywh", "left top": "xywh", "x1 y1": "xywh"}
_STARTS |= dict.fromkeys(("xcenter ycenter", "centerx centery", "cx cy", "xc yc"), "cxcywh")
_FORMS = {
    **dict.fromkeys(_CORNERS, "xyxy"),
    **{
        f"{start} {size}": form
        for size in ("w h", "width height")
        for start, form in _STARTS.items()
    },
}
_IN_ONE_CELL = "bbox", "box", "bboxes", "boxes"
_WITHOUT_A_HEADER = [*"012345"]
"""The columns of a table without a header, as RetinaNet has them."""


def coordinates(
    names: Collection[str], box_format: str | None = None
) -> tuple[list[str], str | None]:
    """Returns the four columns of a box or the one that lists them, and their form if known."""
    if box_format and [*names] == _WITHOUT_A_HEADER:
        return _WITHOUT_A_HEADER[1:5], box_format
    known = {columns.plain(name).replace("_", "").replace("-", ""): name for name in names}
    for prefix in ("bbox", "box", ""):
        for words, form in _FORMS.items():
            found = [known.get(prefix + word, "") for word in words.split()]
            if all(found) and "x3" not in known:  # which would be points
                return found, box_format or form
    return [*filter(None, [columns.match(_IN_ONE_CELL, names)])], box_format


def has_boxes(names: Collection[str], box_format: str | None) -> bool:
    return bool(OBJECTS in names or coordinates(names, box_format)[0])
