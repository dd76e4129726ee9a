"""Undoes the preparation for a prediction."""

import os
import posixpath
from typing import Any

import numpy as np

from ingest.errors import ConfigError
from ingest.medical import config, nifti, preparation
from ingest.storage.documents import read_json
from ingest.storage.locations import path_in, storage_at

PathOrUri = str | os.PathLike[str]


def to_nifti(prediction: Any, original: PathOrUri, *, prepared: PathOrUri) -> Any:
    """Returns a nibabel image of class ids, on the grid of the scan that they were predicted for.

    Args:
        prediction: It covers the scan's whole prepared volume, padded or not: class ids as D,H,W or
            D,H,W,1, or scores as D,H,W,classes. A batch of one will do too.
        original: The scan's NIfTI file.
        prepared: The folder that `ingest prepare` wrote.

    Raises:
        ConfigError: The prediction does not fit the scan.
        SourceError: A file cannot be read.

    >>> labels = np.load("data/04_3d_tf2/hippocampus_001_y.npy")
    >>> scan = "data/Task04_Hippocampus/imagesTr/hippocampus_001.nii.gz"
    >>> ingest.to_nifti(labels, scan, prepared="data/04_3d_tf2").shape
    (35, 51, 35)
    """
    storage = storage_at(os.fspath(prepared), None, None)
    folder = path_in(storage, os.fspath(prepared))
    settings = config.read_config(storage, posixpath.join(folder, config.NAME))
    form = None
    if config.UNFINISHED in storage.list(folder).files:
        form = read_json(storage, posixpath.join(folder, config.UNFINISHED)).get("affine")
    storage = storage_at(os.fspath(original), None, None)
    with nifti.opened(storage, *storage.files([path_in(storage, os.fspath(original))])) as image:
        geometry = nifti.VoxelGrid.of(image, form)
        box = preparation.box_of(np.nan_to_num(nifti.voxels(image), posinf=0))
    result = np.zeros(geometry.sides, np.uint8)
    cropped = result[box].shape
    sides = preparation.resampled_sides(cropped, geometry.spacing, settings.spacings)
    values = _unpadded(_checked(prediction), sides, settings.patch_size, original)
    by_slice = preparation.is_anisotropic(geometry.spacing, settings.spacings)
    if values.shape[3] == 1:
        result[box] = preparation.resample_labels(values[..., 0].astype("u1"), cropped, by_slice)
    else:  # class by class, since all scores at full size may not fit in memory
        best = np.full(cropped, -np.inf, np.float32)
        for label in range(values.shape[3]):
            score = preparation.resample(values[..., label].astype("f4"), cropped, 1, by_slice)
            result[box][score > best] = label
            best = np.maximum(best, score)
    restored = type(image)(result.T, image.affine, image.header, dtype=np.uint8)
    restored.header["cal_min"] = restored.header["cal_max"] = 0
    return restored


def _checked(prediction: Any) -> np.ndarray:
    values = np.asarray(prediction)
    are_ids = values.dtype.kind in "biu"
    if (len(values.shape) == 5 and len(values) == 1) or (
        values.ndim == 4 and len(values) == 1 and are_ids and values.shape[3] > 1
    ):
        values = values[0]
    if values.ndim == 3:
        values = values[..., None]
    if values.ndim != 4 or values.dtype.kind not in "biuf" or values.shape[3] > 256:
        raise ConfigError(
            f"the prediction must be D,H,W or D,H,W,classes, not {values.dtype} {values.shape}"
        )
    if values.shape[3] == 1 and (values.astype(np.uint8) != values).any():
        raise ConfigError("a prediction of one channel must hold class ids from 0 to 255")
    return values


def _unpadded(
    values: np.ndarray, sides: tuple[int, ...], patch: list[int], original: PathOrUri
) -> np.ndarray:
    if values.shape[:3] == sides:
        return values
    window = preparation.training_window(sides, patch)
    if values.shape[:3] != window.sides:
        raise ConfigError(
            f"the prediction has the sides {values.shape[:3]}, but {original} is prepared as "
            f"{sides}, or {window.sides} for training. Channels must come last"
        )
    inside, target = window.overlap(sides)
    result = np.zeros((*sides, values.shape[3]), values.dtype)
    result[inside] = values[target]
    return result
