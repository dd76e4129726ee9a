"""Counts which images the core decoded, and what was left to the libraries."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Usage:
    deferred: int = 0
    """How many files were decoded in the core."""
    files: Counter[str] = field(default_factory=Counter)
    """How many files were left to a library, by the reason."""
    steps: Counter[str] = field(default_factory=Counter)
    """The calls for which a deferred image became an ordinary one, by their name."""

    def add(self, other: "Usage") -> None:
        self.deferred += other.deferred
        self.files.update(other.files)
        self.steps.update(other.steps)

    @property
    def share(self) -> float | None:
        """The share of the files that the core decoded, or None if there were no files."""
        total = self.deferred + self.files.total()
        return self.deferred / total if total else None

    def __str__(self) -> str:
        if not (total := self.deferred + self.files.total()):
            return "No file has been decoded with Pillow or torchvision."
        share = 100 * self.deferred // total
        sentences = [f"{self.deferred:,} of {total:,} images ({share}%) went through the core."]
        for start, counts in (("The others were", self.files), ("Pillow took over in", self.steps)):
            if counts:
                listed = (f"{name} ({count:,})" for name, count in counts.most_common(_SHOWN))
                sentences.append(f"{start} {', '.join(listed)}.")
        return " ".join(sentences)


_SHOWN = 5
_current = Usage()


def note_file(reason: str | None = None) -> None:
    """Counts a file that was deferred or, with a `reason`, one that was not."""
    if reason:
        _current.files[reason] += 1
    else:
        _current.deferred += 1


def note_decoded(count: int) -> None:
    """Counts files that went through the core in another way."""
    _current.deferred += count


def note_step(name: str) -> None:
    _current.steps[name] += 1


def take() -> Usage | None:
    """Returns what this process has counted since the last call, or None."""
    global _current
    if not (_current.deferred or _current.files or _current.steps):
        return None
    taken, _current = _current, Usage()
    return taken


@contextmanager
def uncounted() -> Iterator[None]:
    global _current
    kept, _current = _current, Usage()
    try:
        yield
    finally:
        _current = kept
