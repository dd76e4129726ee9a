"""A checkpoint folder: `model.pt`, `optimizer.pt`, and the rest as `run.json`."""

import json
from pathlib import Path
from typing import Any

import torch

from ingest import ConfigError
from jobs.training.job import Job

VERSION = 1
WEIGHTS, _OPTIMIZER, _RUN = "model.pt", "optimizer.pt", "run.json"


def _settings(job: Job) -> dict[str, Any]:
    return {"model": job.model, "recipe": job.recipe, "size": job.size, "classes": job.classes}


def save(
    folder: Path,
    job: Job,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    progress: dict[str, Any],
) -> None:
    torch.save({name: value.cpu() for name, value in model.state_dict().items()}, folder / WEIGHTS)
    torch.save(optimizer.state_dict(), folder / _OPTIMIZER)
    (folder / _RUN).write_text(json.dumps({"version": VERSION, **_settings(job), **progress}))


def load(
    folder: Path, job: Job, model: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> dict[str, Any]:
    """Restores the model and the optimiser, and returns the rest."""
    try:
        run: dict[str, Any] = json.loads((folder / _RUN).read_text())
        _check(run, job)
        for part, name in ((model, WEIGHTS), (optimizer, _OPTIMIZER)):
            part.load_state_dict(torch.load(folder / name, map_location="cpu", weights_only=True))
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
