"""Finds a split by name."""

import re
from collections.abc import Collection
from typing import NoReturn

from ingest.errors import SourceError

_ALIASES = (("train", "training"), ("val", "valid", "validation"), ("test", "testing"))
_SPLIT_NAMES = frozenset(name for names in _ALIASES for name in names)
_DECORATED = re.compile(
    rf"(?:(?:.*[-_ ])?(?:seg|imgs?|images?)[-_ ])?({'|'.join(sorted(_SPLIT_NAMES))})"
    r"(?:[-_ ]?(?:\d{4}|imgs?|images?|set|data|dataset))?"
)
_WITHIN = re.compile(rf"(|.*[-_ ])({'|'.join(sorted(_SPLIT_NAMES))})(|[-_ ].*)", re.IGNORECASE)


def is_split_name(name: str) -> bool:
    return name.lower() in _SPLIT_NAMES


def split_meant(name: str) -> str | None:
    """Returns train, val or test, also for names such as train2017, test_images and seg_train."""
    match = _DECORATED.fullmatch(name.lower())
    return next(group[0] for group in _ALIASES if match[1] in group) if match else None


def match_split(split: str, names: Collection[str]) -> list[str]:
    """Returns the exact name, or else those in another letter case or with the same meaning.

    Args:
        split: The name that is wanted, such as "val".
        names: The names that there are, such as "validation".
    """
    if split in names:
        return [split]
    meanings = next((group for group in _ALIASES if split.lower() in group), (split.lower(),))
    plain = [name for name in names if name.lower() in meanings]
    decorated = plain or [name for name in names if split_meant(name) == meanings[0]]
    return decorated or [name for name, own in twin_splits(names).items() if own == meanings[0]]


def twin_splits(names: Collection[str]) -> dict[str, str | None]:
    """Returns the splits of names that differ in nothing else, as cars_train and cars_test do."""
    groups: dict[tuple[str, str], dict[str, str | None]] = {}
    for name in names:
        if match := _WITHIN.fullmatch(name):
            groups.setdefault((match[1], match[3]), {})[name] = split_meant(match[2])
    return {n: own for group in groups.values() if len(group) > 1 for n, own in group.items()}


def find_split(split: str, names: Collection[str], location: str) -> str:
    matches = match_split(split, names)
    if len(matches) > 1:
        raise SourceError(f"{location}: split {split!r} could be {summarise(matches)}; name one")
    if not matches:
        raise SourceError(
            f"{location} has no split {split!r}; it has {summarise(names) or 'none'}. "
            "Leave out the split if this is the split's own folder"
        )
    return matches[0]


def choose_split(split: str | None, names: Collection[str], location: str) -> str:
    """Returns the name of the split that was asked for, or else of the only one."""
    if split is None and len(names) != 1:
        refuse_splits(names, location)
    return min(names) if split is None else find_split(split, names, location)


def refuse_splits(names: Collection[str], location: str, other_way: str = "") -> NoReturn:
    """Asks the user to choose a split. `other_way` continues that sentence."""
    raise SourceError(
        f"{location} holds the splits {summarise(names)}; choose one with split={other_way}"
    )


def summarise(names: Collection[str], most: int = 6) -> str:
    shown = ", ".join(map(repr, sorted(names)[:most]))
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")
