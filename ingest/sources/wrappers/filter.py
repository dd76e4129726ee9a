"""Keeps the samples whose label passes a test."""

import logging
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks.failures import BadSample
from actors.codecs.label_maps import decode_label_map
from actors.user_code.modules import ModuleReloader
from ingest.errors import ConfigError
from ingest.sources.catalog import Catalog
from ingest.sources.scan import survey
from ingest.sources.wrappers.selection import Selection

_log = logging.getLogger("ingest")


def filtered(source: Catalog, predicate: Callable[[Any], Any], key: str | None) -> Catalog:
    if not callable(predicate):
        raise ConfigError(f"filter needs a function of a label, not {predicate!r:.80}")
    if key is not None and not (isinstance(key, str) and key):
        raise ConfigError(f"key must be a name for the filter, such as 'crowded', not {key!r:.80}")
    if "label" not in source.schema:
        raise ConfigError("filter needs a source with labels")
    if not len(source):
        return source
    question = key and f"filter under the key {key}"
    found = survey(
        source.without_images(),
        "filtering",
        question,
        _Question(ModuleReloader(), predicate, source.name),
    )
    for row in np.flatnonzero(found[blocks.FAILURE].is_valid()).tolist():
        reason = found[blocks.FAILURE][row]["reason"]
        _log.warning("keeping %s, which cannot be tested: %s", source.name(row), reason)
    return Selection(source, np.flatnonzero(found["kept"]))


@dataclass(frozen=True)
class _Question:
    first: ModuleReloader
    predicate: Callable[[Any], Any]
    name_of: Callable[[int], str]

    def __call__(self, block: pa.Table) -> pa.Table:
        labels = blocks.values_of(blocks.whole(block["label"]))
        failures = block[blocks.FAILURE].to_pylist()
        kept = [True] * len(block)
        for row in (row for row, failure in enumerate(failures) if failure is None):
            try:
                kept[row] = self._test(labels[row], block["index"][row].as_py())
            except BadSample as failure:
                failures[row] = blocks.describe(failure)
        return pa.table({"kept": kept, blocks.FAILURE: blocks.failure_column(failures)})

    def _test(self, label: Any, sample: int) -> bool:
        if isinstance(label, bytes):
            label = decode_label_map(bytearray(label), exif=True)
        try:
            return bool(self.predicate(label))
        except Exception as error:
            raise ConfigError(
                f"the filter failed on sample {sample}: {error!r}, for {self.name_of(sample)}\n"
                + traceback.format_exc().rstrip()
            ) from None
