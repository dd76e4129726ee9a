import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).parents[2]
STORED_FILES = REPOSITORY / "tests/stored"
BIN = Path(sys.executable).parent


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


@contextmanager
def started(*command, cwd=None, **environment):
    """A process in a session of its own. It and its children are gone afterwards."""
    process = subprocess.Popen(
        # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
        ["env", "--default-signal=INT", *map(str, command)],
        cwd=cwd,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        process.kill()
        process.wait()


def run(*command, status=0, timeout=280, **options):
    with started(*command, **options) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    assert process.returncode == status, stdout + stderr
    return subprocess.CompletedProcess(command, status, stdout, stderr)


def command(*arguments, status=0, **options):
    """The JSON that `ingest` prints."""
    done = run(BIN / "ingest", *arguments, "--json", status=status, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return json.loads(done.stdout)


def killed(condition, *arguments, **options):
    """Runs `ingest` until the condition holds, and gives it no chance to tidy up."""
    with started(BIN / "ingest", *arguments, **options) as process:
        wait_until(lambda: condition() or process.poll() is not None)
        assert process.poll() is None, process.communicate()
