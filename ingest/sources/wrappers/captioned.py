"""Another catalog's samples, with captions from a list or from a text file each."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa

from actors import blocks, kinds
from actors.blocks.failures import BadSample
from actors.kinds.schema import IMAGE, Schema
from actors.operations import Draw
from ingest.sources.catalog import Catalog, Load, Reader, load_now
from ingest.sources.labels.columns import CAPTION
from ingest.sources.request import Request
from ingest.sources.wrappers.selection import Selection
from ingest.storage.cache import key_of

_FILE = "__caption_file"
_MOST_BYTES = 1 << 20


def caption_in(data: bytes | memoryview, encoding: str | None) -> str:
    """Returns the text of a caption's file, without the white space around it."""
    if len(data) > _MOST_BYTES:
        raise BadSample(f"its {len(data):,} bytes are over a caption's limit of 1 MiB")
    try:
        text = str(data, encoding or json.detect_encoding(bytes(data[:4])))
    except UnicodeDecodeError as error:
        raise BadSample(
            f"the text is not {error.encoding}. Save it as UTF-8, or name its encoding, as in "
            "encoding='cp1252', or pass caption=False"
        ) from None
    return text.removeprefix("\ufeff").rstrip("\x1a").strip()


def without_gaps(request: Request, where: str, catalog: Catalog, has: np.ndarray) -> Catalog:
    """Refuses the samples that have no caption, or leaves them out if the user allows it."""
    if has.all():
        return catalog
    lacking = [*map(catalog.name, np.flatnonzero(~has).tolist())]
    remedy = "pass caption=False to read no captions, or "
    ignored = request.leave_out(where, "samples without a caption", lacking, "no caption", remedy)
    kept = Selection(catalog, np.flatnonzero(has))
    kept.ignored = {**catalog.ignored, **ignored}
    return kept


class _Captioned(Selection):
    def __init__(self, samples: Catalog) -> None:
        super().__init__(samples, np.arange(len(samples)))

    @cached_property
    def schema(self) -> Schema:
        return Schema({**self._parent.schema, CAPTION: kinds.Text()})

    def identify(self) -> Iterable[bytes | memoryview]:
        """Identifies the samples alone, so that a run may resume on mended captions."""
        return self._parent.identify()


class ListedCaptions(_Captioned):
    def __init__(self, samples: Catalog, captions: pa.Array) -> None:
        super().__init__(samples)
        self._captions = captions

    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        return self._parent.locate(ids, load).append_column(CAPTION, self._captions.take(ids))

    def version(self) -> str:
        return key_of(self._parent.version(), self._captions.to_pylist())


class CaptionFiles(_Captioned):
    """Captions from a text file each. Workers read those, so opening only lists them."""

    def __init__(self, samples: Catalog, files: Catalog, encoding: str | None) -> None:
        """Adds captions to the samples. `files` has each one's text file as its image."""
        super().__init__(samples)
        self._files, self._encoding = files, encoding

    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        files = self._files.locate(ids).to_struct_array()
        return self._parent.locate(ids, load).append_column(_FILE, files)

    def reader(self) -> Reader:
        return _CaptionReader(self._parent.reader(), self._files.reader(), self._encoding)

    def reader_for(self, draw: Draw) -> Reader:
        return _CaptionReader(self._parent.reader_for(draw), self._files.reader(), self._encoding)

    def version(self) -> str:
        return key_of(self._parent.version(), self._files.version(), self._encoding)

    def files(self) -> Iterable[str]:
        return chain(self._parent.files(), self._files.files())


@dataclass(frozen=True)
class _CaptionReader:
    read_samples: Reader
    read_files: Reader
    encoding: str | None

    def __call__(self, ticket: pa.Table) -> pa.Table:
        block = self.read_samples(ticket.drop_columns(_FILE))
        located = pa.table(pa.RecordBatch.from_struct_array(blocks.whole(ticket[_FILE])))
        files = self.read_files(located)
        failures = block[blocks.FAILURE].to_pylist()
        texts = [""] * len(ticket)
        rows = zip(files[IMAGE].to_pylist(), files[blocks.FAILURE].to_pylist(), strict=True)
        for row, (data, failure) in enumerate(rows):
            try:
                texts[row] = caption_in(data, self.encoding)
            except BadSample as error:
                failure = blocks.describe(error)
            if failure and not failures[row]:
                name = located[0][row]["path"].as_py().decode(errors="replace")
                failures[row] = {**failure, "reason": f"its caption {name}: {failure['reason']}"}
        block = block.drop_columns(blocks.FAILURE)
        block = block.append_column(blocks.FAILURE, blocks.failure_column(failures))
        return block.append_column(CAPTION, pa.array(texts, pa.large_string()))
