"""What a sample is made of: named fields, each of a kind."""

from collections.abc import Collection, Iterator, Mapping

import pyarrow as pa

from actors import blocks, kinds
from actors.kinds import Attached, Kind, Media
from actors.kinds.objects import BOX_LABELS, BOXES, CROWD, KEYPOINTS, MASKS
from actors.operations.host import MAIN_VIEW

IMAGE, LABEL = "image", "label"
_OBJECT_KINDS: dict[str, Kind] = {
    BOXES: kinds.Boxes(),
    BOX_LABELS: kinds.BoxLabels(),
    CROWD: kinds.Crowd(),
    MASKS: kinds.Masks(),
    KEYPOINTS: kinds.Keypoints(),
}


class Schema(Mapping[str, Kind]):
    """The fields of a source's samples: a mapping from each name to its kind.

    Transforms work on the *media* fields, such as images or volumes. *Followers*, such as label
    maps and boxes, lie on a media field and follow its geometry. Other fields pass through.

    Args:
        fields: The kind of each field. At least one must be a `Media`.

    >>> source.schema
    Schema(image: image, label: label)
    """

    def __init__(self, fields: Mapping[str, Kind]) -> None:
        media = ((name, kind) for name, kind in fields.items() if isinstance(kind, Media))
        self.media = dict(sorted(media, key=lambda pair: pair[0] != IMAGE))
        """The media fields. Erasing applies to the first."""
        self._fields: dict[str, Kind] = {**self.media, **fields}
        if not self.media:
            raise ValueError(f"a schema needs a media field, but has only {', '.join(fields)}")
        self.lead_name, self.lead = next(iter(self.media.items()))
        followers = ((name, kind) for name, kind in fields.items() if isinstance(kind, Attached))
        self.followers = dict(sorted(followers, key=lambda pair: pair[1].opens_late))
        self.unmovable = [name for name, kind in fields.items() if kind.is_unmovable]

    @classmethod
    def usual(cls, encoded: pa.Table, **stated: Kind) -> "Schema":
        """Infers the kinds of an encoded block's columns, other than those that are `stated`.

        `image` holds images, and a `label` of files holds label maps.
        """
        usual: dict[str, Kind] = {IMAGE: kinds.Image()}
        if LABEL in encoded.column_names and encoded[LABEL].type == pa.large_binary():
            usual[LABEL] = kinds.LabelMap()
        names = (name for name in encoded.column_names if name != "index" and name[:2] != "__")
        known = usual | stated
        return cls({name: known.get(name) or plain_kind(name, encoded[name]) for name in names})

    def __getitem__(self, name: str) -> Kind:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"Schema({', '.join(f'{name}: {kind.name}' for name, kind in self.items())})"

    @property
    def has_label_maps(self) -> bool:
        """Whether `label` is a class for each pixel of an image."""
        return type(self.get(LABEL)) is kinds.LabelMap

    @property
    def has_objects(self) -> bool:
        """Whether samples have boxes."""
        return type(self.get(BOXES)) is kinds.Boxes

    def owner(self, follower: str) -> str:
        """Returns the media field whose geometry this follower has in a batch."""
        return self.followers[follower].attached_to or self.lead_name

    def followers_of(self, media: str) -> dict[str, Attached]:
        """Returns the followers that this field's transforms see.

        One that names no field is seen by all, since a draw may depend on it.
        """
        return {n: kind for n, kind in self.followers.items() if kind.attached_to in (None, media)}

    def view_name(self, media: str, view: str) -> str:
        """Returns the name that a view of this media field has in a batch."""
        if view == MAIN_VIEW:
            return media
        return view if media == self.lead_name else f"{media}_{view}"

    def failure_of(self, media: str, failure: blocks.Failure) -> blocks.Failure:
        """Adds the media field's name to a failure, unless it is the first field."""
        if media == self.lead_name:
            return failure
        return {**failure, "reason": f"its {media!r}: {failure['reason']}"}


def object_kinds(names: Collection[str]) -> dict[str, Kind]:
    """Returns the kinds of the detection fields among these, which need boxes and their labels."""
    is_detection = BOXES in names and BOX_LABELS in names
    return {name: kind for name, kind in _OBJECT_KINDS.items() if is_detection and name in names}


def plain_kind(name: str, column: pa.Array | pa.ChunkedArray) -> Kind:
    """Returns the kind of a column that transforms leave alone."""
    if not blocks.are_numbers(column):
        return kinds.Text()
    return kinds.Label() if name == LABEL else kinds.Numbers()
