"""A task of the Medical Segmentation Decathlon: `dataset.json`, and the files that it names."""

import posixpath
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ingest.errors import SourceError
from ingest.medical import nifti
from ingest.medical.preparation import CtRange
from ingest.storage import File, Storage
from ingest.storage.documents import described_by, read_json

_DESCRIPTION = "dataset.json"
_TOLERANCE_MM = 0.01


class Known(NamedTuple):
    patch_3d: tuple[int, int, int]
    patch_2d: tuple[int, int]
    between_slices: float
    in_plane: float
    ct: CtRange | None = None


KNOWN = {
    "01": Known((128, 128, 128), (192, 160), 1, 1),
    "02": Known((80, 192, 160), (320, 256), 1.37, 1.25),
    "03": Known((128, 128, 128), (512, 512), 1, 0.7676, CtRange(-17, 201, 99.4, 39.36)),
    "04": Known((40, 56, 40), (56, 40), 1, 1),
    "05": Known((20, 320, 256), (320, 320), 3.6, 0.62),
    "06": Known((80, 192, 160), (512, 512), 1.24, 0.79, CtRange(-1024, 325, -158.58, 324.7)),
    "07": Known((40, 224, 224), (512, 512), 2.5, 0.8, CtRange(-96, 215, 77.9, 75.4)),
    "08": Known((64, 192, 192), (512, 512), 1.5, 0.8, CtRange(-3, 243, 104.37, 52.62)),
    "09": Known((64, 192, 160), (512, 512), 1.6, 0.79, CtRange(-41, 176, 99.29, 39.47)),
    "10": Known((56, 192, 160), (512, 512), 3, 0.78, CtRange(-30, 165.82, 62.18, 32.65)),
}


class Case(NamedTuple):
    name: str
    image: File
    label: File | None


@dataclass(frozen=True)
class Task:
    storage: Storage
    folder: str
    is_ct: bool
    channels: int
    classes: list[str]

    @property
    def known(self) -> Known | None:
        number = re.match(r"task(\d\d)(?!\d)", posixpath.basename(self.folder), re.IGNORECASE)
        return KNOWN.get(number[1]) if number else None

    def geometry(self, case: Case) -> nifti.Geometry:
        """From the headers, which must agree with each other and with the task."""
        image, where = nifti.read_geometry(self.storage, case.image), self.uri(case.image)
        if image.channels != self.channels:
            raise SourceError(
                f"{where} has {image.channels} channels, but {_DESCRIPTION} names {self.channels}"
            )
        if case.label is None:
            return image
        label = nifti.read_geometry(self.storage, case.label)
        differences: dict[str, tuple[Any, Any]] = {
            "shape": (
                image.sides[::-1],
                (*label.sides[::-1], label.channels)[: 3 + (label.channels > 1)],
            ),
            "spacing": (image.spacing[::-1], label.spacing[::-1]),
            "orientation or origin": (image.affine[:3], label.affine[:3]),
        }
        for what, (ours, theirs) in differences.items():
            if len(ours) != len(theirs) or not np.allclose(ours, theirs, 1e-5, _TOLERANCE_MM):
                raise SourceError(
                    f"{where} and its label {self.uri(case.label)} differ in {what}: "
                    f"{np.round(ours, 3).tolist()} and {np.round(theirs, 3).tolist()}"
                )
        return image

    def image(self, case: Case, nan_to_zero: bool) -> np.ndarray:
        image = nifti.read_voxels(self.storage, case.image)
        if (bad := ~np.isfinite(image)).any() and not nan_to_zero:
            raise SourceError(
                f"{self.uri(case.image)} has {bad.sum():,} NaN or infinite voxels; "
                "mend it, or pass --nan-to-zero"
            )
        image[bad] = 0
        return image

    def labels(self, file: File) -> np.ndarray:
        (stored,) = nifti.read_voxels(self.storage, file)
        labels = np.nan_to_num(stored).clip(0, len(self.classes) - 1).round().astype(np.uint8)
        # A header's scaling can leave whole numbers a little off.
        if (wrong := ~(np.abs(labels - stored) < 1e-3)).any():
            raise SourceError(
                f"{self.uri(file)} holds the value {stored[wrong][0]:g}, but {_DESCRIPTION} "
                f"names the labels 0 to {len(self.classes) - 1}"
            )
        return labels

    def uri(self, file: File) -> str:
        return self.storage.uri(file.path)


def read_task(storage: Storage, folder: str, *parts: str) -> tuple[Task, list[list[Case]]]:
    """With the cases of each part, "training" or "test"."""
    path = posixpath.join(folder, _DESCRIPTION)
    found = read_json(storage, path)
    with described_by(storage.uri(path), "a Decathlon task"):
        labels = {int(number): str(name) for number, name in found["labels"].items()}
        if min(labels) < 0 or max(labels) > 255:
            raise ValueError("labels must be numbered from 0 to 255")
        classes = [labels.get(number, str(number)) for number in range(max(labels) + 1)]
        is_ct = found["modality"]["0"].upper() == "CT"
        task = Task(storage, folder, is_ct, len(found["modality"]), classes)
        return task, [_cases(task, part, found[part]) for part in parts]


def _cases(task: Task, part: str, entries: list[Any]) -> list[Case]:
    def files(paths: list[str]) -> list[File]:
        return task.storage.files(posixpath.normpath(posixpath.join(task.folder, p)) for p in paths)

    def name(path: str) -> str:
        return re.sub(r"\.nii(\.gz)?$", "", posixpath.basename(path), flags=re.IGNORECASE)

    entries = [{"image": entry} if isinstance(entry, str) else entry for entry in entries]
    entries = [entry for entry in entries if not name(entry["image"]).startswith(".")]
    names = [name(entry["image"]) for entry in entries]
    if not names:
        raise ValueError(f"{part!r} lists no case")
    if (commonest := Counter(names).most_common(1)[0])[1] > 1:
        raise ValueError(f"{part!r} has several cases called {commonest[0]!r}")
    images = files([entry["image"] for entry in entries])
    labels = files([e["label"] for e in entries]) if part == "training" else [None] * len(names)
    return sorted(map(Case, names, images, labels))
