"""A checkpoint folder: the engine's files, and the rest as `run.json`. And the best weights."""

import json
from pathlib import Path
from typing import Any

from ingest import ConfigError, SourceError
from jobs.outputs import Output
from jobs.training.engine import Engine
from jobs.training.job import Job

VERSION = 1
FOLDER = "checkpoints"
_RUN, _BEST = "run.json", "best.json"
_SUFFIXES = {"torch": ".pt", "tensorflow": ".npz"}
_IF_ABSENT = {"framework": "torch", "mode": None, "preprocessing": None}


def _settings(job: Job) -> dict[str, Any]:
    names = ("framework", "model", "recipe", "mode", "size", "classes")
    return {name: getattr(job, name) for name in names}


def save(folder: Path, job: Job, engine: Engine, progress: dict[str, Any]) -> None:
    engine.save(folder)
    (folder / _RUN).write_text(json.dumps({"version": VERSION, **_settings(job), **progress}))


def best_weights(framework: str) -> str:
    return "best" + _SUFFIXES[framework]


def keep_best(output: Output, job: Job, weights: bytes, scores: dict[str, Any]) -> None:
    output.write(best_weights(job.framework), weights)
    settings = {**_settings(job), "preprocessing": job.preprocessing}
    output.write_json(_BEST, {"version": VERSION, **settings, **scores})


def best_in(output: Output) -> tuple[dict[str, Any], bytes]:
    """A run's settings and best weights; in a run that kept no best, its latest."""
    try:
        if run := output.record(_BEST, VERSION):
            return run, output.read(best_weights(run["framework"]))
        folder = output.below(FOLDER)
        for name in sorted(folder.listing().folders, reverse=True):
            if run := folder.below(name).record(_RUN, VERSION):
                run = {**_IF_ABSENT, **run}
                return run, folder.below(name).read("model" + _SUFFIXES[run["framework"]])
    except SourceError as error:
        raise ConfigError(f"--model: {error}. It must be the --output of `ingest train`") from None
    raise ConfigError(
        f"--model {output} holds no trained model. It must be the --output of `ingest train`, "
        "after its first epoch"
    )


def load(folder: Path, job: Job, engine: Engine) -> dict[str, Any]:
    """Restores the model and the optimiser, and returns the rest."""
    try:
        run: dict[str, Any] = {**_IF_ABSENT, **json.loads((folder / _RUN).read_text())}
        _check(run, job)
        engine.load(folder)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"cannot read the checkpoint {folder}: {error!r:.200}. Choose another --output"
        ) from None
    return run


def _check(run: dict[str, Any], job: Job) -> None:
    if run["version"] != VERSION:
        raise ConfigError(
            f"{job.output} holds a checkpoint of version {run['version']}; upgrade ray-ingest"
        )
    for name, ours in _settings(job).items():
        if run[name] != ours:
            raise ConfigError(
                f"{job.output} holds a run with {name} {run[name]!r:.80}, not {ours!r:.80}. "
                "Repeat its settings to continue it, or choose another --output"
            )
