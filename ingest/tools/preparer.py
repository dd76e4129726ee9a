"""Prepares the cases of a medical task, and continues an unfinished preparation."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from ingest import ConfigError, arguments, extras
from ingest.medical import config, nifti, preparation, statistics
from ingest.medical.config import Config
from ingest.medical.nifti import VoxelGrid
from ingest.medical.preparation import CtRange
from ingest.medical.tasks import Case, MedicalTask, read_task
from ingest.runtime.parallel import map_on_workers
from ingest.sources.request import version_of
from ingest.storage.locations import path_in, storage_at
from ingest.storage.receipts import digest_of
from ingest.tools.connection import connect_for_tasks
from ingest.tools.outputs import Output, npy_of

T = TypeVar("T")
_VERSION = 1
_KINDS = "x", "y", "meta"
_SUBFOLDERS = "val", "test"
# The raw and the resampled volume, and a spline's float64 copies of one channel.
_BYTES_PER_VALUE, _BYTES_PER_VOXEL = 12, 28
_log = logging.getLogger("ingest")


class _Options(NamedTuple):
    data: str
    dim: int
    mode: str
    patch_size: list[int] | None
    nan_to_zero: bool
    affine: str | None
    root: Output


def prepare(
    location: str,
    destination: str,
    *,
    dim: int = 3,
    mode: str = "train",
    patch_size: Sequence[int] | None = None,
    nan_to_zero: bool = False,
    affine: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Turns a task's NIfTI files into nnU-Net's arrays, and returns a summary.

    Args:
        location: A task of the Medical Segmentation Decathlon or of nnU-Net.
        destination: A new folder, or one whose preparation is to go on.
        dim: The network's dimensions, 2 or 3.
        mode: "train", or "val" or "test" for a subfolder with no labels or padding.
        patch_size: The default is the task's.
        nan_to_zero: Whether NaN and infinite voxels become 0 instead of being refused.
        affine: Which of a header's two affines counts where they disagree.
        overwrite: Whether files that ingest did not write may be replaced.

    Raises:
        ConfigError: The destination was prepared differently.
        SourceError: The task cannot be read.
    """
    arguments.choice("dim", dim, (2, 3))
    arguments.choice("mode", mode, ("train", *_SUBFOLDERS))
    arguments.choice("affine", affine, (None, *nifti.FORMS))
    root = Output.apart_from(destination, location, overwrite)
    patch = list(patch_size or ())
    return _run(_Options(location, dim, mode, patch or None, nan_to_zero, affine, root))


def _run(options: _Options) -> dict[str, Any]:
    extras.require("medical", "preparing volumes")
    if options.patch_size and len(options.patch_size) != options.dim:
        raise ConfigError(f"patch_size= needs {options.dim} sides with dim={options.dim}")
    storage = storage_at(options.data, None, None)
    parts = ["training", "test"] if options.mode == "test" else ["training"]
    folder = path_in(storage, options.data)
    task, (training, *others) = read_task(storage, folder, *parts, form=options.affine)
    cases = (others or [training])[0]
    if options.mode == "val":
        cases = [case._replace(label=None) for case in cases]
    geometries = storage.map(task.geometry, cases)
    root = options.root
    output = root if options.mode == "train" else root.below(options.mode)
    output.require_outside(options.data)
    earlier = output.record(config.UNFINISHED, _VERSION)
    if earlier is None:
        output.require_empty(config.NAME, *_SUBFOLDERS)
    with output.claimed():
        connect_for_tasks(options.data)
        output.require_shared()
        settings = _settings(
            options, task, training, earlier or root.record(config.UNFINISHED, _VERSION)
        )
        stamps = {case.name: _stamp(task, [case]) for case in cases}
        record = _start(output, {**settings, "cases": stamps}, earlier)
        chosen = Config(**settings["config"])
        there = output.listing().files
        kinds = "x", "y" if options.mode == "train" else "meta"
        missing = [c for c in cases if any(f"{c.name}_{kind}.npy" not in there for kind in kinds)]
        ct = settings["ct"] and CtRange(*settings["ct"])
        work = partial(_prepare, task, output, {*there}, chosen, ct, options.nan_to_zero)
        try:
            for digests in _each("preparing", work, missing, _memory(geometries, chosen.spacings)):
                record["digests"] |= digests
        finally:
            output.write_json(config.UNFINISHED, record)
        if config.NAME not in there:
            output.write(config.NAME, chosen.pickled())
        if not root.listing().files.keys() & {config.NAME, config.UNFINISHED}:
            root.write(config.NAME, chosen.pickled())
    return {
        "output": str(output),
        "cases": len(cases),
        "written": len(missing),
        **settings["config"],
        "ct": ct and ct._asdict(),
    }


def _settings(
    options: _Options, task: MedicalTask, training: list[Case], earlier: dict[str, Any] | None
) -> dict[str, Any]:
    """Returns the settings, which every mode takes from the training cases."""
    patch: Any = options.patch_size
    stamp = _stamp(task, training)
    if earlier and (conflict := _conflict(options, task, earlier)):
        options.root.require_overwrite(f"is prepared {conflict}")
    elif earlier:
        had_ct = earlier.get("are_ct", [bool(earlier["ct"]) and is_ct for is_ct in task.are_ct])
        is_alike = had_ct == task.are_ct and any(had_ct) == bool(earlier["ct"])
        if earlier["training"] == stamp and is_alike:
            return {key: value for key, value in earlier.items() if key not in ("cases", "digests")}
        patch = earlier["config"]["patch_size"]
    known, ct = task.known, None
    geometries = task.storage.map(task.geometry, training)
    if known:
        _log.info("taking nnU-Net's settings for this task's number")
        spacing = [known.between_slices, known.in_plane, known.in_plane][-options.dim :]
        patch = patch or (known.patch_3d if options.dim == 3 else known.patch_2d)
    else:
        spacing = statistics.target_spacing(geometries)[-options.dim :]
        patch = patch or statistics.usual_patch(geometries, spacing)
    if any(task.are_ct) and not (ct := known and known.ct):
        measure = partial(_foreground, task, options.nan_to_zero)
        ct = statistics.ct_range(_each("measuring", measure, training, _memory(geometries, [1, 1])))
    chosen = Config(list(patch), list(map(float, spacing)), len(task.classes), task.channels)
    return {
        "version": _VERSION,
        "config": chosen._asdict(),
        "ct": ct and list(ct),
        "are_ct": task.are_ct,
        "classes": task.classes,
        "training": stamp,
        **({"affine": task.form} if task.form else {}),
    }


def _conflict(options: _Options, task: MedicalTask, earlier: dict[str, Any]) -> str | None:
    """Returns how the output was prepared, if that is not what is asked for now."""
    patch = earlier["config"]["patch_size"]
    if len(patch) != options.dim or options.patch_size not in (None, patch):
        return f"for patches of {patch}"
    if earlier["classes"] != task.classes:
        return "from another task"
    if earlier.get("affine") != task.form:
        return f"with affine={earlier['affine']}" if "affine" in earlier else "without affine="
    return None


def _stamp(task: MedicalTask, cases: list[Case]) -> str:
    return version_of(task.storage, (f for c in cases for f in (*c.images, c.label) if f))[:16]


def _start(
    output: Output, record: dict[str, Any], earlier: dict[str, Any] | None
) -> dict[str, Any]:
    """Removes what is out of date, and returns the record with the digests of what is left."""
    digests, before = (earlier or {}).get("digests", {}), (earlier or {}).get("cases", {})
    if earlier and not before.keys() & record["cases"].keys():
        output.require_overwrite("is prepared from other cases")
    kept = before.items() & record["cases"].items() if earlier and _agree(earlier, record) else ()
    stale = {*before, *record["cases"]} - {case for case, _ in kept}
    there = output.listing().files
    files = {
        name: case for case in stale for kind in _KINDS if (name := f"{case}_{kind}.npy") in there
    }
    for name, case in files.items():
        # A killed run, or an older version, has left no digests of its cases.
        if case not in before or (name in digests and digests[name] != output.digest(name)):
            output.below(name).require_overwrite("exists, and is not as ingest wrote it")
    if stale:
        folders = [output.below(name) for name in _SUBFOLDERS]
        others = {f: r for f in folders if (r := f.record(config.UNFINISHED, _VERSION))}
        outdated = [folder for folder, other in others.items() if not _agree(other, record)]
        _remove_configs([output, *outdated], [*filter(None, [earlier, record]), *others.values()])
    for name in files:
        output.remove(name)
    record["digests"] = {name: digest for name, digest in digests.items() if name not in files}
    output.write_json(config.UNFINISHED, record)
    return record


def _agree(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether a case gives the same arrays under both records."""
    channels = {tuple(record["are_ct"]) for record in (first, second) if "are_ct" in record}
    same = all(first.get(key) == second.get(key) for key in ("config", "ct", "affine"))
    return same and len(channels) < 2


def _remove_configs(folders: list[Output], records: list[dict[str, Any]]) -> None:
    """Marks the folders as unfinished. A config is ours if it says what one of the records does."""
    ours = [None, *(digest_of(Config(**record["config"]).pickled()) for record in records)]
    for folder in folders:
        if folder.digest(config.NAME) not in ours:
            folder.below(config.NAME).require_overwrite("exists, and is not as ingest wrote it")
    for folder in folders:
        folder.remove(config.NAME)


def _each(title: str, work: Callable[[Case], T], cases: list[Case], memory: int) -> Iterator[T]:
    results = map_on_workers(work, cases, memory=memory, name=lambda case: case.images[0].path)
    yield from tqdm(results, title, len(cases), leave=False, unit="case", disable=None)


def _memory(geometries: Sequence[VoxelGrid], target: Sequence[float]) -> int:
    return max(
        math.prod(sides) * (_BYTES_PER_VALUE * found.channels + _BYTES_PER_VOXEL)
        for found in geometries
        for sides in (found.sides, preparation.resampled_sides(found.sides, found.spacing, target))
    )


def _foreground(task: MedicalTask, nan_to_zero: bool, case: Case) -> statistics.Histogram:
    assert case.label is not None
    channel = task.image(case, nan_to_zero)[task.are_ct.index(True)]
    return statistics.Histogram.of(channel[task.labels(case.label) > 0])


def _prepare(
    task: MedicalTask,
    output: Output,
    there: set[str],
    chosen: Config,
    ct: CtRange | None,
    nan_to_zero: bool,
    case: Case,
) -> dict[str, str]:
    """Writes those of the case's files that are not `there`, and returns their digests."""
    image = task.image(case, nan_to_zero)
    labels = case.label and task.labels(case.label)
    ranges = [ct if is_ct else None for is_ct in task.are_ct]
    arrays = preparation.prepare(image, labels, task.geometry(case).spacing, chosen, ranges)
    digests = {}
    for kind, array in arrays.items():
        if (name := f"{case.name}_{kind}.npy") not in there:
            output.write(name, content := npy_of(array))
            digests[name] = digest_of(content)
    return digests
