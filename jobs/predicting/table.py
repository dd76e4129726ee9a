"""The file of predictions."""

import posixpath
import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

import ingest
from jobs.outputs import Output

# A spreadsheet computes a cell that starts like this, even in quotes. A number is harmless.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)(\s*[=+\-@]|[\t\r])")
_DECIMALS = 6


@dataclass(frozen=True)
class TableFile:
    folder: Output
    name: str

    @classmethod
    def at(cls, location: str, *, outside: str) -> "TableFile":
        place = Output.at(location, outside=outside)
        folder, name = posixpath.split(place.folder)
        if not name.lower().endswith((".csv", ".parquet")):
            raise ingest.ConfigError(f"the output must end in .csv or .parquet, not {location}")
        if place.filesystem.get_file_info(place.folder).type == pa.fs.FileType.Directory:
            raise ingest.ConfigError(f"the output {place} is a folder; name a file")
        return cls(replace(place, folder=folder), name)

    def __str__(self) -> str:
        return str(self.folder.below(self.name))

    @property
    def scratch(self) -> Output:
        return self.folder.below(f".{self.name}.progress")

    def write(self, source: ingest.Source, classes: list[str], rows: np.ndarray) -> None:
        from pyarrow import csv, parquet

        is_csv, is_bad = self.name.lower().endswith(".csv"), rows["class"] < 0
        cell = _as_text if is_csv else _as_unicode
        columns = {
            "name": pa.array(map(cell, map(source.name, range(len(source)))), pa.string()),
            "class": pa.array(map(cell, classes)).take(pa.array(rows["class"], mask=is_bad)),
            "score": pa.array(rows["score"].astype(float).round(_DECIMALS), mask=is_bad),
        }
        sink = pa.BufferOutputStream()
        if is_csv:
            csv.write_csv(pa.table(columns), sink, csv.WriteOptions(quoting_header="none"))
        else:
            parquet.write_table(pa.table(columns), sink, write_page_checksum=True)
        self.folder.write(self.name, sink.getvalue())


def _as_unicode(text: str) -> str:
    """A file's name need not be UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _as_text(text: str) -> str:
    return "'" * bool(_FORMULA.match(text)) + _as_unicode(text)
