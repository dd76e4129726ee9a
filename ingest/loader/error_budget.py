"""The budget of bad samples that a rank may skip."""

import logging
from collections.abc import Callable

from actors.blocks.failures import BadSample
from ingest.errors import SampleError, advice_on_skipping, error_for
from ingest.pipeline.block import Rows

_log = logging.getLogger("ingest")


class ErrorBudget:
    def __init__(self, limit: int, name_of: Callable[[int], str]) -> None:
        self.limit = limit
        self._name_of = name_of
        self.skipped: dict[int, SampleError] = {}

    def charge(self, rows: Rows) -> None:
        """Records the failures among these rows, or raises the first that cannot be skipped."""
        for row, failure in rows.block.failures.items():
            if row not in rows.span:
                continue
            sample = int(rows.block.ids[row])
            if failure["kind"] != BadSample.kind:
                raise error_for(failure, self._name_of(sample))
            if sample in self.skipped:
                continue
            if len(self.skipped) >= self.limit:
                raise error_for(failure, self._name_of(sample), advice_on_skipping(self.limit))
            self.skipped[sample] = SampleError(self._name_of(sample), failure["reason"])
            _log.warning("skipping %s", self.skipped[sample])
