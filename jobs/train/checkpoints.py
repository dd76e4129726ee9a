"""Writes and reads a run's checkpoints and its best weights.

A checkpoint is a folder with the engine's files, and with all else in `run.json`.
"""

import json
import posixpath
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ingest import ConfigError, SourceError
from ingest.tools import Output
from jobs.train.engine import Engine
from jobs.train.job import Job

VERSION = 1
FOLDER, BEST = "checkpoints", "best.json"
SUFFIXES = {"torch": ".pt", "tensorflow": ".npz"}
_WEIGHTS = {stem + suffix for stem in ("best", "model") for suffix in SUFFIXES.values()}
_RUN = "run.json"
_SETTINGS = "framework", "model", "recipe", "mode", "size", "multi_label", "ignores_zero", "classes"


def best_weights(framework: str) -> str:
    return "best" + SUFFIXES[framework]


def last_weights(framework: str) -> str:
    return "model" + SUFFIXES[framework]


def save(folder: Path, job: Job, engine: Engine, progress: dict[str, Any]) -> None:
    engine.save(folder)
    (folder / _RUN).write_text(json.dumps(_record_of(job) | progress))


def load(folder: Path, job: Job, engine: Engine) -> dict[str, Any]:
    """Restores the model and the optimiser, and returns the rest."""
    try:
        run = _completed(json.loads((folder / _RUN).read_text()))
        require_same(run, job)
        engine.load(folder)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"cannot read the checkpoint {folder}: {error!r:.200}. Choose another --output"
        ) from None
    return run


def best_files(job: Job, weights: bytes, scores: dict[str, Any]) -> dict[str, bytes]:
    """Returns the best epoch's weights and record, by their names in the output."""
    record = json.dumps(_record_of(job) | scores, indent=1)
    return {best_weights(job.framework): weights, BEST: record.encode()}


def saved_in(output: Output) -> Iterator[tuple[Output, dict[str, Any]]]:
    """Yields the folder and the record of each of a run's checkpoints, the latest first."""
    folder = output.below(FOLDER)
    for name in sorted(folder.listing().folders, reverse=True):
        if name.startswith("checkpoint_") and (run := folder.below(name).record(_RUN, VERSION)):
            yield folder.below(name), _completed(run)


def best_record(output: Output) -> dict[str, Any] | None:
    run = output.record(BEST, VERSION)
    return run and _completed(run)


def trained_at(place: Output) -> tuple[dict[str, Any], bytes]:
    """Returns a run's settings, and the weights that `place` names.

    A run's folder stands for its best weights or, if it kept none, for its latest.
    """
    output, (parent, name) = place, posixpath.split(place.folder)
    try:
        if name in _WEIGHTS and name in replace(place, folder=parent).listing().files:
            output = replace(place, folder=parent)
        chosen = name if output is not place else None
        if run := best_record(output):
            return run, output.read(chosen or best_weights(run["framework"]))
        for folder, run in saved_in(output):
            return run, output.read(name) if chosen else folder.read(last_weights(run["framework"]))
    except SourceError as error:
        raise ConfigError(f"--model: {error}. It must be the --output of `ingest train`") from None
    raise ConfigError(
        f"--model {output} holds no trained model. It must be the --output of `ingest train`, "
        f"after its first epoch. Weights alone do not name their classes, so they need its {BEST}"
    )


def require_same(run: dict[str, Any], job: Job) -> None:
    """Refuses to continue a run that had other settings or inputs."""
    differences = [
        f"{name} {run.get(name)!r:.80}, not {getattr(job, name)!r:.80}"
        for name in _SETTINGS
        if run.get(name) != getattr(job, name)
    ]
    for name, theirs in run["inputs"].items():
        if theirs != (ours := job.inputs.get(name)):
            title = name.replace("_", " ")
            is_number = isinstance(theirs, int | float)
            differences.append(f"{title} {theirs}, not {ours}" if is_number else f"another {title}")
    if "loader" in run and run["loader"]["source"] != job.train.fingerprint:
        differences.append("another training set")
    if differences:
        raise ConfigError(
            f"{job.output} holds a run with {differences[0]}. Repeat its settings to continue it, "
            "choose another --output, or pass --overwrite to start again"
        )


def _record_of(job: Job) -> dict[str, Any]:
    names = *_SETTINGS, "preprocessing", "inputs", "keeps_its_samples"
    return {"version": VERSION} | {name: getattr(job, name) for name in names}


def _completed(run: dict[str, Any]) -> dict[str, Any]:
    """Fills in the keys that an older record leaves out."""
    return {
        "framework": "torch",
        "mode": None,
        "preprocessing": None,
        "multi_label": False,
        "ignores_zero": run.get("recipe") == "ade20k",
        "inputs": {},
        "keeps_its_samples": "loader" in run,
    } | run
