"""The same samples, drawn equally often from each class."""

from collections.abc import Iterable

import numpy as np

from ingest.errors import ConfigError
from ingest.order.blends import Balanced
from ingest.sources.catalog import Catalog
from ingest.sources.scan import class_ids
from ingest.sources.wrappers.selection import Selection


class Balance(Selection):
    def __init__(self, parent: Catalog) -> None:
        if parent.chunk_bytes > parent.setup.shuffle_memory:
            raise ConfigError(
                f"balance draws from all shards at once, and these can only be read whole: "
                f"{parent.chunk_bytes:,} bytes. Open them with at least that shuffle_memory, "
                "or store them uncompressed as MDS, TFRecord or tar"
            )
        ids = class_ids(parent) if len(parent) else None
        if ids is None or not (ids >= 0).any():
            raise ConfigError("balance needs a source whose labels are classes")
        if (classless := np.flatnonzero(ids < 0)).size:
            raise ConfigError(
                f"balance would never draw {len(classless):,} samples that are damaged or have no "
                f"class, such as {parent.name(int(classless[0]))}. To leave them out, pass "
                "source.select(np.flatnonzero(source.labels >= 0))"
            )
        super().__init__(parent, np.arange(len(parent)))
        self._members = np.argsort(ids, kind="stable")
        sizes = np.unique(ids, return_counts=True)[1]
        self.order = Balanced(len(parent), sizes, self._members)

    def identify(self) -> Iterable[bytes | memoryview]:
        return b"balance", self._parent.fingerprint.encode(), self._members.astype("<i8").data
