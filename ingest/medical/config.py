"""nnU-Net's `config.pkl`, which is read as plain data and never as code."""

import io
import operator
import pickle
from typing import Any, NamedTuple, NoReturn

from ingest.errors import SourceError
from ingest.storage import Storage, reading

NAME = "config.pkl"
UNFINISHED = ".preparation.json"
"""The file that marks a folder from the start of `ingest prepare` until the config is there."""
_MOST_BYTES = 1 << 16


class Config(NamedTuple):
    patch_size: list[int]
    spacings: list[float]
    n_class: int
    in_channels: int

    def pickled(self) -> bytes:
        return pickle.dumps(self._asdict(), protocol=4)


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}, and only plain data is read")


def read_config(storage: Storage, path: str) -> Config:
    with reading(storage.uri(path)):
        file = storage.file(path)
        data = storage.fetch(file, 0, min(file.size, _MOST_BYTES))
    try:
        found: Any = _PlainData(io.BytesIO(data)).load()
        config = Config(
            [operator.index(side) for side in found["patch_size"]],
            [float(spacing) for spacing in found["spacings"]],
            operator.index(found["n_class"]),
            operator.index(found["in_channels"]),
        )
        if len(config.patch_size) not in (2, 3) or min(config.patch_size) < 1:
            raise ValueError(f"patch_size is {config.patch_size}")
        if not 0 < config.n_class <= 256:
            raise ValueError(f"n_class is {config.n_class}")
    except Exception as error:  # pickle raises nearly anything on damaged data
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise SourceError(f"{storage.uri(path)} is not nnU-Net's config: {cause}") from None
    return config
