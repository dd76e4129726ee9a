"""Tells whether a file on a disk is still the one that `open` saw."""

import os
import time
from dataclasses import dataclass, field

import xxhash

from actors.blocks.failures import Unreadable

CHANGED = "it has changed since the source was opened; open it again"
# A stamp has a hash of each of these, so that a `chmod` can be told from a new file.
_WRITTEN, _INODE, _TOUCHED = (((1 << 21) - 1) << shift for shift in (42, 21, 0))


def stamp_of(found: os.stat_result) -> int:
    parts = {_WRITTEN: found.st_mtime_ns, _INODE: found.st_ino, _TOUCHED: found.st_ctime_ns}
    return sum(mask & xxhash.xxh3_64_intdigest(b"%d" % value) for mask, value in parts.items())


@dataclass(frozen=True)
class Opening:
    """Says where and when the files' stamps were taken."""

    node: str = field(default_factory=lambda: os.uname().nodename)
    time_ns: int = field(default_factory=time.time_ns)

    def check(self, size: int, stamp: int, found: os.stat_result) -> None:
        differs = stamp ^ stamp_of(found)
        if differs and self.node == os.uname().nodename:
            # Some mounts number their files anew, but moving one into place also touches it.
            is_new = bool(differs & _WRITTEN or (differs & _INODE and differs & _TOUCHED))
        else:  # another node may have a copy of its own
            is_new = bool(differs & _WRITTEN) and found.st_mtime_ns > self.time_ns
        if is_new or found.st_size != size:
            raise Unreadable(CHANGED)
