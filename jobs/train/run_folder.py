"""Chooses a run's folder, and decides which of the files there a run may continue or replace."""

import argparse
import itertools
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ingest import ConfigError, IngestError
from ingest.tools import Output
from jobs.flags.output import output_from
from jobs.train import checkpoints, report, trained_on
from jobs.train.job import Job

PRETRAINING = "pretrain"
_RUNS = "runs"
_RAYS_INDEX = "checkpoint_manager_snapshot.json"
"""Ray Train restores and deletes the checkpoints that this file lists."""
_RAYS_NAME = re.compile(r"checkpoint_\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d\.\d{6}")


@contextmanager
def chosen(options: argparse.Namespace) -> Iterator[Output]:
    """Gives `--output`, or else a new folder under `runs/`, which goes if it stays empty."""
    if options.output:
        yield output_from(options)
        return
    data, runs = Output.at(options.data), Path(_RUNS).absolute()
    if Output.at(str(runs)).lies_within(data):
        runs = Path(data.folder).resolve().parent / _RUNS
    name = re.sub(r"[^\w-]+", "-", Path(data.folder).stem).strip("-") or "run"
    for suffix in itertools.chain([""], (f"-{number}" for number in itertools.count(2))):
        output = output_from(options, str(runs / (name + suffix)))
        try:
            os.makedirs(output.folder)
            break
        except OSError as error:
            if not os.path.lexists(output.folder):
                raise ConfigError(
                    f"cannot make {output}: {error.strerror}; pass --output"
                ) from None
    try:
        yield output
    finally:
        with suppress(OSError):
            os.rmdir(output.folder)


def earlier_run(output: Output) -> dict[str, Any] | None:
    """Returns the record of the latest checkpoint, or else of the best epoch."""
    for _, run in checkpoints.saved_in(output):
        return run
    return _own_best(output)


def prepare(job: Job, output: Output) -> None:
    """Refuses a folder that the job can neither continue nor start in.

    With --overwrite, it removes the earlier run instead. The caller has claimed the folder.
    """
    names = [checkpoints.BEST, checkpoints.best_weights(job.framework), report.PAGE]
    names += [checkpoints.last_weights(job.framework), trained_on.FILE]
    saved = [*checkpoints.saved_in(output)]
    earlier = earlier_run(output)
    if earlier:
        _adopt(output, earlier["framework"], [folder for folder, _ in saved])
    try:
        if earlier:
            checkpoints.require_same(earlier, job)
    except ConfigError:
        if not output.overwrite:
            raise
        output.below(checkpoints.FOLDER).remove(_RAYS_INDEX)
        for folder, _ in saved:
            output.filesystem.delete_dir(folder.folder)
        for name in names:
            output.withdraw(name)
    output.require_replaceable(*names)
    if not saved and _RAYS_INDEX in (folder := output.below(checkpoints.FOLDER)).listing().files:
        folder.withdraw(_RAYS_INDEX)


def remove_abandoned_checkpoints(output: Output) -> None:
    """Removes the checkpoints that a restart kept Ray Train from listing, and so from deleting.

    One that is newer than all listed ones stays, since Ray Train may be about to list it.
    """
    folder = output.below(checkpoints.FOLDER)
    if _RAYS_INDEX not in folder.listing().files:
        return
    listed = _RAYS_NAME.findall(folder.read(_RAYS_INDEX).decode(errors="replace"))
    for saved, _ in [*checkpoints.saved_in(output)]:
        name = posixpath.basename(saved.folder)
        if _RAYS_NAME.fullmatch(name) and name not in listed and name < max(listed, default=""):
            output.filesystem.delete_dir(saved.folder)


def _own_best(output: Output) -> dict[str, Any] | None:
    """Returns our `best.json`, or None. A user's file of that name is guarded like any other."""
    with suppress(IngestError):
        if (run := checkpoints.best_record(output)) and {"recipe", "classes"} <= run.keys():
            return run
    return None


def _adopt(output: Output, framework: str, saved: list[Output]) -> None:
    """Gives receipts to the files that are evidently this run's, though they have none."""
    there = output.listing().files
    last = checkpoints.last_weights(framework)
    best = checkpoints.best_weights(framework)
    if last in there and any(output.read(last) == folder.read(last) for folder in saved):
        output.adopt(last)
    if _own_best(output):
        output.adopt(checkpoints.BEST)
        if best in there and there[best].size in [f.listing().files[last].size for f in saved]:
            output.adopt(best)
    if report.PAGE in there and report.MARK in output.read(report.PAGE):
        output.adopt(report.PAGE)
