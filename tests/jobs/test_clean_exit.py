"""Ray Train's controller must not outlive its run."""

import ctypes
import os
from contextlib import suppress

import psutil
import pytest
import ray

from jobs.train.clean_exit import CleanExit
from tests.support.processes import wait_until


@pytest.mark.slow
def test_an_actor_ends_though_a_native_exit_handler_would_hang(shared_ray):
    @ray.remote(num_cpus=0)
    class Controller:
        def __init__(self):
            libc = ctypes.CDLL(None)
            libc.on_exit(libc.pause, None)

        def configure(self, callback):
            return os.getpid()

    controller = Controller.remote()
    process = psutil.Process(ray.get(controller.configure.remote(CleanExit()), timeout=100))
    del controller
    with suppress(psutil.NoSuchProcess):
        wait_until(lambda: process.status() == "zombie", 30)
