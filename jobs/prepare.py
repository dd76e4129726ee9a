"""Turn the NIfTI files of a Decathlon or nnU-Net task into the arrays that nnU-Net trains on."""

import argparse
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from tqdm import tqdm

from ingest import ConfigError
from ingest.medical import config, extra, nifti, preparation, statistics
from ingest.medical.config import Config
from ingest.medical.nifti import Geometry
from ingest.medical.preparation import CtRange
from ingest.medical.tasks import Case, Task, read_task
from ingest.runtime.spreading import on_ray
from ingest.sources.request import version_of
from ingest.storage.locations import path_in, storage_at
from jobs.options import at_least, connect_for_tasks
from jobs.outputs import Output

T = TypeVar("T")
EXAMPLE = "ingest prepare data/Task04_Hippocampus data/04_3d_tf2 --dim 3"
_VERSION = 1
_KINDS = "x", "y", "meta"
# The raw and the resampled volume, and a spline's float64 copies of one channel.
_BYTES_PER_VALUE, _BYTES_PER_VOXEL = 12, 28
_log = logging.getLogger("ingest")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", help="a new folder, or one whose preparation is to go on")
    parser.add_argument("--dim", type=int, choices=(2, 3), default=3, help="default: 3")
    parser.add_argument(
        "--mode",
        choices=("train", "val", "test"),
        default="train",
        help="val (the training images) and test go into subfolders, with no labels or padding",
    )
    parser.add_argument(
        "--patch-size", type=at_least(1), nargs="+", metavar="SIDE", help="default: the task's"
    )
    parser.add_argument(
        "--nan-to-zero", action="store_true", help="instead of refusing NaN and infinite voxels"
    )
    parser.add_argument(
        "--affine", choices=nifti.FORMS, help="which counts where a header's two disagree"
    )


def run(options: argparse.Namespace) -> dict[str, Any]:
    extra("nibabel"), extra("scipy")
    if options.patch_size and len(options.patch_size) != options.dim:
        raise ConfigError(f"--patch-size needs {options.dim} sides with --dim {options.dim}")
    storage = storage_at(options.data, None, None)
    parts = ["training", "test"] if options.mode == "test" else ["training"]
    folder = path_in(storage, options.data)
    task, (training, *others) = read_task(storage, folder, *parts, form=options.affine)
    cases = (others or [training])[0]
    if options.mode == "val":
        cases = [case._replace(label=None) for case in cases]
    geometries = storage.map(task.geometry, cases)
    root = Output.at(options.output)
    output = root if options.mode == "train" else root.below(options.mode)
    earlier = output.record(config.UNFINISHED, _VERSION)
    if earlier is None:
        output.require_empty(config.NAME, "val", "test")
    with output.claimed():
        connect_for_tasks(options.data)
        output.require_shared()
        settings = _settings(
            options, task, training, earlier or root.record(config.UNFINISHED, _VERSION)
        )
        stamps = {case.name: _stamp(task, [case]) for case in cases}
        _start(output, {**settings, "cases": stamps}, earlier)
        chosen = Config(**settings["config"])
        there, kinds = output.listing().files, ("x", "y" if options.mode == "train" else "meta")
        missing = [c for c in cases if any(f"{c.name}_{kind}.npy" not in there for kind in kinds)]
        ct = settings["ct"] and CtRange(*settings["ct"])
        work = partial(_prepare, task, output, chosen, ct, options.nan_to_zero)
        list(_each("preparing", work, missing, _memory(geometries, chosen.spacings)))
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


def describe(result: dict[str, Any]) -> str:
    kept = result["cases"] - result["written"]
    patch = "×".join(map(str, result["patch_size"]))
    return f"{result['cases']} cases in {result['output']}, for patches of {patch}" + (
        f"; {kept} were there already" if kept else ""
    )


def _settings(
    options: argparse.Namespace, task: Task, training: list[Case], earlier: dict[str, Any] | None
) -> dict[str, Any]:
    """Every mode takes them from the training cases."""
    patch, stamp = options.patch_size, _stamp(task, training)
    if earlier:
        before = earlier["config"]["patch_size"]
        if len(before) != options.dim or patch not in (None, before):
            raise ConfigError(
                f"{options.output} is prepared for patches of {before}; choose another"
            )
        if earlier["classes"] != task.classes:
            raise ConfigError(f"{options.output} is prepared from another task; choose another")
        if earlier.get("affine") != task.form:
            how = (
                f"with --affine {earlier['affine']}" if "affine" in earlier else "without --affine"
            )
            raise ConfigError(f"{options.output} is prepared {how}; choose another")
        if earlier["training"] == stamp:
            return {name: value for name, value in earlier.items() if name != "cases"}
        patch = before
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
        "classes": task.classes,
        "training": stamp,
        **({"affine": task.form} if task.form else {}),
    }


def _stamp(task: Task, cases: list[Case]) -> str:
    return version_of(task.storage, (f for c in cases for f in (*c.images, c.label) if f))[:16]


def _start(output: Output, record: dict[str, Any], earlier: dict[str, Any] | None) -> None:
    """Removes what an earlier run made from other files or statistics."""
    if record == earlier:
        return
    if earlier and not earlier["cases"].keys() & record["cases"].keys():
        raise ConfigError(f"{output} is prepared from other cases; choose another output")
    output.remove(config.NAME)
    if earlier:
        is_alike = all(earlier[name] == record[name] for name in ("config", "ct"))
        for case, stamp in earlier["cases"].items():
            if not is_alike or record["cases"].get(case) != stamp:
                for kind in _KINDS:
                    output.remove(f"{case.replace('/', '')}_{kind}.npy")
    output.write_json(config.UNFINISHED, record)


def _each(title: str, work: Callable[[Case], T], cases: list[Case], memory: int) -> Iterator[T]:
    results = on_ray(work, cases, memory=memory, name=lambda case: case.images[0].path)
    yield from tqdm(results, title, len(cases), leave=False, unit="case", disable=None)


def _memory(geometries: Sequence[Geometry], target: Sequence[float]) -> int:
    return max(
        math.prod(sides) * (_BYTES_PER_VALUE * found.channels + _BYTES_PER_VOXEL)
        for found in geometries
        for sides in (found.sides, preparation.resampled_sides(found.sides, found.spacing, target))
    )


def _foreground(task: Task, nan_to_zero: bool, case: Case) -> statistics.Levels:
    assert case.label is not None
    channel = task.image(case, nan_to_zero)[task.are_ct.index(True)]
    return statistics.Levels.of(channel[task.labels(case.label) > 0])


def _prepare(
    task: Task, output: Output, chosen: Config, ct: CtRange | None, nan_to_zero: bool, case: Case
) -> None:
    image, labels = task.image(case, nan_to_zero), case.label and task.labels(case.label)
    ranges = [ct if is_ct else None for is_ct in task.are_ct]
    arrays = preparation.prepare(image, labels, task.geometry(case).spacing, chosen, ranges)
    for kind, array in arrays.items():
        output.write_array(f"{case.name}_{kind}.npy", array)
