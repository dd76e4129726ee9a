"""A checkpoint folder: the engine's files, and the rest as `run.json`."""

import json
from pathlib import Path
from typing import Any

from ingest import ConfigError
from jobs.training.engine import Engine
from jobs.training.job import Job

VERSION = 1
_RUN = "run.json"
_IF_ABSENT = {"framework": "torch", "mode": None}


def _settings(job: Job) -> dict[str, Any]:
    names = ("framework", "model", "recipe", "mode", "size", "classes")
    return {name: getattr(job, name) for name in names}


def save(folder: Path, job: Job, engine: Engine, progress: dict[str, Any]) -> None:
    engine.save(folder)
    (folder / _RUN).write_text(json.dumps({"version": VERSION, **_settings(job), **progress}))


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
