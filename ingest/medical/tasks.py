"""A task of the Decathlon, or of nnU-Net v1 or v2: `dataset.json`, and its cases' files."""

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
_CHOOSE = "choose with --affine sform or --affine qform"
_CT_TASKS = re.compile(
    "task(03_liver|06_lung|07_pancreas|08_hepaticvessel|09_spleen|10_colon)", re.IGNORECASE
)
_CHANNEL = re.compile(r"(?P<case>.+)_(?P<number>\d{4})\.nii(\.gz)?", re.IGNORECASE)


class KnownTask(NamedTuple):
    patch_3d: tuple[int, int, int]
    patch_2d: tuple[int, int]
    between_slices: float
    in_plane: float
    ct: CtRange | None = None


KNOWN = {
    "01": KnownTask((128, 128, 128), (192, 160), 1, 1),
    "02": KnownTask((80, 192, 160), (320, 256), 1.37, 1.25),
    "03": KnownTask((128, 128, 128), (512, 512), 1, 0.7676, CtRange(-17, 201, 99.4, 39.36)),
    "04": KnownTask((40, 56, 40), (56, 40), 1, 1),
    "05": KnownTask((20, 320, 256), (320, 320), 3.6, 0.62),
    "06": KnownTask((80, 192, 160), (512, 512), 1.24, 0.79, CtRange(-1024, 325, -158.58, 324.7)),
    "07": KnownTask((40, 224, 224), (512, 512), 2.5, 0.8, CtRange(-96, 215, 77.9, 75.4)),
    "08": KnownTask((64, 192, 192), (512, 512), 1.5, 0.8, CtRange(-3, 243, 104.37, 52.62)),
    "09": KnownTask((64, 192, 160), (512, 512), 1.6, 0.79, CtRange(-41, 176, 99.29, 39.47)),
    "10": KnownTask((56, 192, 160), (512, 512), 3, 0.78, CtRange(-30, 165.82, 62.18, 32.65)),
}


class Case(NamedTuple):
    name: str
    images: tuple[File, ...]
    label: File | None


@dataclass(frozen=True)
class MedicalTask:
    storage: Storage
    folder: str
    are_ct: list[bool]
    classes: list[str]
    form: str | None = None
    """Which of a header's two affines counts."""

    @property
    def channels(self) -> int:
        return len(self.are_ct)

    @property
    def known(self) -> KnownTask | None:
        number = re.match(r"task(\d\d)(?!\d)", posixpath.basename(self.folder), re.IGNORECASE)
        known = KNOWN.get(number[1]) if number else None
        # Another organ's range of intensities would clip away what this task is about.
        is_original = bool(_CT_TASKS.match(posixpath.basename(self.folder)))
        return known if is_original or not known else known._replace(ct=None)

    def geometry(self, case: Case) -> nifti.VoxelGrid:
        """Reads the voxel grid from the headers, which must agree with each other and with the
        task."""
        found = [self._geometry(file) for file in case.images]
        if (channels := sum(one.channels for one in found)) != self.channels:
            where = self.uri(case.images[0])
            raise SourceError(
                f"{where} has {channels} channels, but {_DESCRIPTION} names {self.channels}"
            )
        for file, other in zip(case.images[1:], found[1:], strict=True):
            self._compare(case.images[0], found[0], "channel", file, other)
        if case.label:
            self._compare(case.images[0], found[0], "label", case.label, self._geometry(case.label))
        return found[0]._replace(channels=channels)

    def _geometry(self, file: File) -> nifti.VoxelGrid:
        found = nifti.read_geometry(self.storage, file, self.form)
        stated = nifti.spacing_of(found.affine)
        if not self.form and not np.allclose(stated, found.spacing, 1e-2):
            raise SourceError(
                f"{self.uri(file)} has the spacing {_shown(stated[::-1])} by its sform, and "
                f"{_shown(found.spacing[::-1])} by its qform; {_CHOOSE}"
            )
        return found

    def _compare(
        self, file: File, image: nifti.VoxelGrid, role: str, partner: File, other: nifti.VoxelGrid
    ) -> None:
        # Compare the same forms: a tool that writes only a qform has copied the image's.
        shared = [form for form in nifti.FORMS if form in image.forms and form in other.forms]
        affines = [
            g.forms[shared[0]] if shared and not self.form else g.affine for g in (image, other)
        ]
        differences: dict[str, tuple[Any, Any]] = {
            "shape": (
                image.sides[::-1],
                (*other.sides[::-1], other.channels)[: 3 + (other.channels > 1)],
            ),
            "spacing": (image.spacing[::-1], other.spacing[::-1]),
            "orientation or origin": (affines[0][:3], affines[1][:3]),
        }
        pair = f"{self.uri(file)} and its {role} {self.uri(partner)}"
        agree = [form for form in shared if _are_close(image.forms[form], other.forms[form])]
        for what, (ours, theirs) in differences.items():
            if not _are_close(ours, theirs):
                hint = f". Their {agree[0]}s agree; {_CHOOSE}" if agree and what != "shape" else ""
                raise SourceError(
                    f"{pair} differ in {what}: {_shown(ours)} and {_shown(theirs)}{hint}"
                )
        if not self.form and agree != shared:
            raise SourceError(f"{pair} have the same sform, but not the same qform; {_CHOOSE}")

    def image(self, case: Case, nan_to_zero: bool) -> np.ndarray:
        parts = [self._finite(file, nan_to_zero) for file in case.images]
        return np.concatenate(parts) if parts[1:] else parts[0]

    def _finite(self, file: File, nan_to_zero: bool) -> np.ndarray:
        image = nifti.read_voxels(self.storage, file)
        if (bad := ~np.isfinite(image)).any() and not nan_to_zero:
            raise SourceError(
                f"{self.uri(file)} has {bad.sum():,} NaN or infinite voxels; "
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


def _are_close(ours: Any, theirs: Any) -> bool:
    return len(ours) == len(theirs) and np.allclose(ours, theirs, 1e-5, _TOLERANCE_MM)


def _shown(numbers: Any) -> object:
    return np.round(numbers, 3).tolist()


def read_task(
    storage: Storage, folder: str, *parts: str, form: str | None = None
) -> tuple[MedicalTask, list[list[Case]]]:
    """Reads a task, and the cases of each part, "training" or "test"."""
    path = posixpath.join(folder, _DESCRIPTION)
    found = read_json(storage, path)
    with described_by(storage.uri(path), "a task of the Decathlon or of nnU-Net"):
        modalities = found.get("channel_names") or found["modality"]
        are_ct = [modalities[number].upper() == "CT" for number in sorted(modalities, key=int)]
        if not (ending := found.get("file_ending", ".nii")).lower().startswith(".nii"):
            raise ValueError(f"its files end in {ending}, and only NIfTI is read")
        task = MedicalTask(storage, folder, are_ct, _classes(found["labels"]), form)
        cases = [_cases(task, part, _entries(task, part, found)) for part in parts]
        if "file_ending" in found and len(cases[0]) != found.get("numTraining", len(cases[0])):
            raise ValueError(f"it counts {found['numTraining']} cases, but has {len(cases[0])}")
        return task, cases


def _classes(labels: dict[str, Any]) -> list[str]:
    """Returns the class names.

    nnU-Net v2 maps names to numbers or regions, and the others map the reverse.
    """
    if all(number.lstrip("-").isdecimal() for number in labels):
        names = {int(number): str(name) for number, name in labels.items()}
    else:
        regions = {name: [*map(int, np.ravel(numbers))] for name, numbers in labels.items()}
        names = {number: str(number) for numbers in regions.values() for number in numbers}
        names |= {numbers[0]: name for name, numbers in regions.items() if len(numbers) == 1}
    if min(names) < 0 or max(names) > 255:
        raise ValueError("labels must be numbered from 0 to 255")
    return [names.get(number, str(number)) for number in range(max(names) + 1)]


def _entries(
    task: MedicalTask, part: str, found: dict[str, Any]
) -> list[tuple[str, list[str], str]]:
    """Returns each case's name, and the paths of its images and its label."""
    if part == "training" and "dataset" in found:
        return [(name, case["images"], case["label"]) for name, case in found["dataset"].items()]
    folder = "imagesTr" if part == "training" else "imagesTs"
    channels: dict[str, list[str]] = {}
    if folder in task.storage.list(task.folder).folders:
        for name in sorted(task.storage.list(posixpath.join(task.folder, folder)).files):
            if match := _CHANNEL.fullmatch(name):
                channels.setdefault(match["case"], []).append(f"{folder}/{name}")
    if "file_ending" in found:
        return [(n, paths, f"labelsTr/{n}{found['file_ending']}") for n, paths in channels.items()]
    # nnU-Net v1 lists a case as the Decathlon does, but has a file for each channel.
    listed = [{"image": entry} if isinstance(entry, str) else entry for entry in found[part]]
    names = (re.sub(r"(?i)\.nii(\.gz)?$", "", posixpath.basename(e["image"])) for e in listed)
    return [
        (name, channels.get(name, [entry["image"]]), entry["label"] if part == "training" else "")
        for name, entry in zip(names, listed, strict=True)
    ]


def _cases(task: MedicalTask, part: str, entries: list[tuple[str, list[str], str]]) -> list[Case]:
    def find(entry: tuple[str, list[str], str]) -> Case:
        name, images, label = entry
        paths = [*images, label] if part == "training" else images
        files = task.storage.files(
            posixpath.normpath(posixpath.join(task.folder, p)) for p in paths
        )
        return Case(name, (*files[: len(images)],), files[-1] if part == "training" else None)

    entries = [entry for entry in entries if not entry[0].startswith(".")]
    if not entries:
        raise ValueError(f"{part!r} has no case")
    if (commonest := Counter(name for name, _, _ in entries).most_common(1)[0])[1] > 1:
        raise ValueError(f"{part!r} has several cases called {commonest[0]!r}")
    if strange := [name for name, _, _ in entries if "/" in name]:
        raise ValueError(f"{strange[0]!r} is no name for a case")
    return sorted(task.storage.map(find, entries))
