"""Reads a NIfTI file into C,D,H,W order, and says what is wrong with a bad one."""

import gzip
import logging
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from actors.blocks.failures import RowFailure
from ingest import extras
from ingest.errors import IngestError, SourceError
from ingest.storage import GZIP_MAGIC, File, Storage, reading

MOST_VOXELS = 1 << 31
FORMS = "sform", "qform"
_NIFTI2_STARTS = (540).to_bytes(4, "little"), (540).to_bytes(4, "big")


class VoxelGrid(NamedTuple):
    channels: int
    sides: tuple[int, ...]
    """The depth, height and width, in the order of `spacing`."""
    spacing: tuple[float, ...]
    affine: np.ndarray
    forms: dict[str, np.ndarray]
    """Those of the header's two affines, "sform" and "qform", that it marks as valid."""

    @classmethod
    def of(cls, image: Any, form: str | None = None) -> "VoxelGrid":
        """Reads a header.

        Without a `form`, the affine is nibabel's choice and the spacing is the qform's.
        """
        shape, header = (*image.shape, 1, 1, 1), image.header
        forms = {n: getattr(header, f"get_{n}")() for n in FORMS if header[f"{n}_code"]}
        affine = forms.get(form or "", image.affine)
        spacing = header["pixdim"][1:4].tolist()[::-1]
        if form == "sform":
            spacing = spacing_of(affine)
        if not all(0 < step < math.inf for step in spacing):
            raise ValueError(f"its spacing is {spacing[::-1]}")
        if math.prod(shape[4:]) != 1 or min(shape) < 1 or math.prod(shape) > MOST_VOXELS:
            raise ValueError(
                f"its shape is {image.shape}; the limits are 4 axes and {MOST_VOXELS:,} voxels"
            )
        if image.get_data_dtype().kind not in "biuf":
            raise ValueError(f"its voxels are {image.get_data_dtype()}, not real numbers")
        return cls(shape[3], shape[2::-1], tuple(spacing), affine, forms)


def spacing_of(affine: np.ndarray) -> list[float]:
    return [float(step) for step in np.linalg.norm(affine[:3, :3], axis=0)[::-1]]


@contextmanager
def opened(storage: Storage, file: File) -> Iterator[Any]:
    """Returns a nibabel image. Only its header is read, until `voxels` asks for more."""
    extras.require("medical", "reading NIfTI files", only="nibabel")
    import nibabel

    where = storage.uri(file.path)
    with _quietly(), reading(where), storage.stream(file) as raw:
        try:
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(GZIP_MAGIC) else raw
            is_second = stream.read(4) in _NIFTI2_STARTS
            stream.seek(0)
            yield (nibabel.Nifti2Image if is_second else nibabel.Nifti1Image).from_stream(stream)
        except (RowFailure, IngestError, MemoryError):
            raise
        except Exception as error:
            raise SourceError(f"{where} cannot be read as NIfTI: {error}") from None


@contextmanager
def _quietly() -> Iterator[None]:
    """Silences nibabel's log lines about odd headers, in this thread alone."""
    log = logging.getLogger("nibabel.global")
    thread = threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(is_from_elsewhere)
    try:
        yield
    finally:
        log.removeFilter(is_from_elsewhere)


def read_geometry(storage: Storage, file: File, form: str | None) -> VoxelGrid:
    with opened(storage, file) as image:
        return VoxelGrid.of(image, form)


def read_voxels(storage: Storage, file: File) -> np.ndarray:
    with opened(storage, file) as image:
        found = voxels(image)
        image.file_map["image"].fileobj.read(1)  # gzip tests its checksum at the end
    return found


def voxels(image: Any) -> np.ndarray:
    """Returns float32 voxels, scaled as the header says."""
    geometry = VoxelGrid.of(image)
    stored = np.array(np.asanyarray(image.dataobj), np.float32, order="F")
    return stored.T.reshape(geometry.channels, *geometry.sides)
