"""Finds a split's folder by name."""

from collections.abc import Collection

from ingest.errors import SourceError

_ALIASES = (("train", "training"), ("val", "valid", "validation"), ("test", "testing"))
_SPLIT_NAMES = frozenset(name for names in _ALIASES for name in names)


def is_split_name(name: str) -> bool:
    return name.lower() in _SPLIT_NAMES


def match_split(split: str, names: Collection[str]) -> list[str]:
    """The exact name, else those in another letter case or with the same meaning."""
    if split in names:
        return [split]
    meanings = next((group for group in _ALIASES if split.lower() in group), (split.lower(),))
    return [name for name in names if name.lower() in meanings]


def find_split(split: str, names: Collection[str], location: str) -> str:
    matches = match_split(split, names)
    if len(matches) > 1:
        raise SourceError(f"{location}: split {split!r} could be {summarise(matches)}; name one")
    if not matches:
        raise SourceError(
            f"{location} has no split {split!r}; it has {summarise(names) or 'no folders'}. "
            "Leave out the split if this is the split's own folder"
        )
    return matches[0]


def summarise(names: Collection[str], most: int = 6) -> str:
    shown = ", ".join(map(repr, sorted(names)[:most]))
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")
