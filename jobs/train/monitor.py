"""Carries progress and errors from the trainers to the command's terminal."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import ray
from tqdm import tqdm

from ingest import IngestError


@dataclass
class RunStatus:
    epoch: int = 0
    step: int = 0
    steps: int = 0
    loss: float | None = None
    lines: list[str] = field(default_factory=list)
    result: dict[str, Any] | None = None
    error: IngestError | None = None


class Board:
    """An actor that outlives the trainers' restarts."""

    def __init__(self) -> None:
        self._status = RunStatus()
        self._checkpoint: dict[str, bytes] = {}
        self._published: dict[str, bytes] = {}

    def publish(self, files: dict[str, bytes]) -> None:
        """Holds files for the driver to write, where the trainers cannot see the output."""
        self._published |= files

    def published(self) -> dict[str, bytes]:
        return self._published

    def keep(self, checkpoint: dict[str, bytes]) -> None:
        """Holds a checkpoint's files, where the trainers cannot see the output."""
        self._checkpoint = checkpoint

    def kept(self) -> dict[str, bytes]:
        return self._checkpoint

    def post(self, **changes: Any) -> None:
        vars(self._status).update(changes)

    def say(self, line: str) -> None:
        if [line] != self._status.lines[-1:]:  # every rank may say the same
            self._status.lines.append(line)

    def read(self) -> RunStatus:
        return self._status


def create_board() -> Any:
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(Board).options(num_cpus=0, label_selector=here).remote()


@contextmanager
def progress_bar(board: Any, epochs: int) -> Iterator[None]:
    finished = threading.Event()

    def follow() -> None:
        printed = 0
        with tqdm(desc="starting", unit="step", leave=False, disable=None) as bar:
            last = False
            while not last:
                last = finished.wait(0.3)
                status = ray.get(board.read.remote())
                for line in status.lines[printed:]:
                    bar.write(line)
                printed = len(status.lines)
                if status.loss is not None:
                    bar.total = epochs * status.steps
                    bar.set_description(f"epoch {status.epoch + 1}/{epochs}", refresh=False)
                    bar.set_postfix(loss=f"{status.loss:.3f}", refresh=False)
                    bar.update(status.epoch * status.steps + status.step - bar.n)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
