"""The life of a worker process: it takes tickets from the queue that all workers share."""

import os
import pickle
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from actors import blocks
from ingest.errors import IngestError
from ingest.runtime.executor import stopped_by
from ingest.runtime.local.shared_memory import Lender, receive_ticket

STARTED = -1
"""The number of a worker's first message, which holds None or why it cannot start."""


class Assignment(NamedTuple):
    """What workers need to know, since the rank may have changed it after the server's start."""

    functions: bytes
    """The pickled functions that each ticket goes through."""
    environment: dict[str, str]
    folder: str
    import_path: list[str]
    preloaded: list[str]
    """The modules that the server imports first, so that workers share their memory."""


def serve(assignment: Assignment, queue: socket.socket, channel: socket.socket) -> None:
    """Runs until the rank closes the queue."""
    with suppress(OSError):  # a sandbox may forbid it
        # A worker that wakes up then leaves the core to the trainer that woke it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # A child's open copy of the channel would hide this worker's death from the rank.
    os.register_at_fork(after_in_child=channel.close)
    np.random.seed()  # All workers start with the server's state.
    lender = Lender(channel)
    blocks.buffer_pool.allocate = lender.allocate
    try:
        os.chdir(assignment.folder)
        functions = pickle.loads(assignment.functions)
    except Exception as error:
        lender.send(STARTED, _explained(error))
        return
    lender.send(STARTED, None)
    while job := receive_ticket(queue):
        lender.take_back()
        lender.send(job[0], _result(functions, job[1]))
        del job


def _result(
    functions: Sequence[Callable[[pa.Table], pa.Table]], table: pa.Table
) -> pa.Table | IngestError:
    try:
        for function in functions:
            table = function(table)
        return table
    except Exception as error:
        return _explained(error)
    finally:  # a worker ends by being killed, which would lose what a Map has printed
        with suppress(OSError, AttributeError):  # there is no output any more
            sys.stdout.flush()


def _explained(error: Exception) -> IngestError:
    if isinstance(error, IngestError):
        return error
    explained = stopped_by(error)
    explained.add_note("In the worker: " + "".join(traceback.format_exception(error)))
    return explained
