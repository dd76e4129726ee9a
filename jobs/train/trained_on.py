"""The images that a run's weights have seen, so that no run that starts from them scores on those.

A run keeps a digest of the pixels of each, end to end in one file beside its weights.
"""

import argparse
import posixpath
from contextlib import suppress
from dataclasses import replace

import numpy as np

import ingest
from ingest.tools import Output, pixel_digests
from jobs.train.job import Job

FILE = "trained_on.v1.bin"
_DIGEST = np.dtype("S16")
_WEIGHTS = "best.pt", "model.pt", "best.npz", "model.npz"


def inherited(options: argparse.Namespace) -> bytes:
    """Returns the digests of the run that `--init` or `--weights` names, if that kept any."""
    if not (location := options.init or options.weights):
        return b""
    run = Output.at(location)
    folder, name = posixpath.split(run.folder)
    if name in _WEIGHTS:
        run = replace(run, folder=folder)
    elif not options.init:
        return b""
    digests = b""
    with suppress(ingest.SourceError):
        digests = run.read(FILE)
    if len(digests) % _DIGEST.itemsize:
        raise ingest.ConfigError(f"{run.below(FILE)} is damaged; remove it to go on without it")
    return digests


def record(job: Job, output: Output) -> None:
    """Writes the file, if another run could start from this one's weights."""
    if job.is_pretrained or job.recipe == "simclr":
        digests = np.union1d(np.frombuffer(job.seen, _DIGEST), pixel_digests(job.train))
        output.publish(FILE, digests.tobytes())


def among(digests: bytes, source: ingest.Source) -> np.ndarray:
    """Returns which of the source's samples have one of these digests."""
    if not digests:
        return np.zeros(len(source), bool)
    own = pixel_digests(source)
    return np.isin(own, np.frombuffer(digests, _DIGEST)) & (own != b"")
