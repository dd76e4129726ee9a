"""Starts a batch back end. On a GPU, it first tries the back end in a process of its own.

A decoder that does not suit the card or its driver may crash instead of failing.
"""

import json
import logging
import os
import subprocess
import sys
import threading
from functools import cache

from actors import backends
from actors.blocks.failures import BackendBroken

_TRIAL_SECONDS = 300
_WITHOUT = {"regions": "decodes whole images", "fuses": "runs without its Triton kernels"}
_log = logging.getLogger("ingest")
_one_trial = threading.Lock()


def start(name: str, device: str) -> backends.BatchBackend:
    abilities: dict[str, bool] = {}
    try:
        if device != "cpu":
            with _one_trial:
                verdicts = trial(name, device)
            if verdicts["plain"]:
                raise BackendBroken(verdicts["plain"])
            abilities = {ability: not verdicts[ability] for ability in _WITHOUT}
        return backends.create(name, device, **abilities)
    except Exception as error:
        reason = error if isinstance(error, BackendBroken) else repr(error)
        message = f"the {name} back end does not work on {device}: {reason!s:.800}"
        raise BackendBroken(message) from error


@cache
def trial(name: str, device: str) -> dict[str, str]:
    """Tests the back end and each further ability, and returns what is wrong with each."""
    kind, _, number = device.partition(":")
    seen_as = f"{kind}:0" if number else kind
    command = [sys.executable, "-P", "-m", "actors.worker.trial", name, seen_as]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if number:  # it sees that card alone, since libraries open a context on the first
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        own = visible.split(",")[int(number) :][:1] if visible else [number]
        environment["CUDA_VISIBLE_DEVICES"] = "".join(own).strip()
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment,
            timeout=_TRIAL_SECONDS,
        )
        last_words = done.stderr.decode(errors="replace").strip()[-300:]
        printed = done.stdout
        ending = f"its trial ended with status {done.returncode}. {last_words}"
    except subprocess.TimeoutExpired as expired:
        printed = expired.stdout or b""
        ending = f"its trial took over {_TRIAL_SECONDS} s"
    verdicts = dict.fromkeys(("plain", *_WITHOUT), ending)
    for line in printed.splitlines():
        if line.startswith(b'{"'):
            verdicts |= json.loads(line)
    for ability, consequence in _WITHOUT.items():
        if verdicts[ability] and not verdicts["plain"]:
            _log.warning(
                "on %s, the %s back end %s: %s", device, name, consequence, verdicts[ability]
            )
    return verdicts
