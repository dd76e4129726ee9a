"""The `cpu` back end: libjpeg-turbo and OpenCV, one sample at a time."""

from actors.backends.cpu.kernels import KERNELS, execute, run
from actors.backends.cpu.rendering import decode, finish, render
from actors.block_work import BlockWork


def fill(work: BlockWork) -> None:
    """Row by row, so that only one full-size image exists at a time."""
    for row in work.rows:
        work.write(work.attempt(row, render, work.open(row), work.settings.reduced))
