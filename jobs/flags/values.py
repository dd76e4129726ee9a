"""Parses and checks the values of flags."""

import argparse
import difflib
from collections.abc import Callable, Iterable


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 0 and below 1, not {text}")
    return float(text)


def count_or_range(text: str) -> tuple[int, int]:
    least, colon, most = text.partition(":")
    ends = at_least(1)(least), at_least(1)(most if colon else least)
    if ends[0] > ends[1]:
        raise argparse.ArgumentTypeError(f"must be MIN:MAX in that order, not {text}")
    return ends


def did_you_mean(name: str, known: Iterable[str], prefix: str = "") -> str:
    """Returns the end of a message that suggests the closest known names, if any are close."""
    close = [prefix + other for other in difflib.get_close_matches(name, [*known])]
    return f"; did you mean {' or '.join(close)}?" if close else ""
