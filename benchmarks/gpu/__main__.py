"""The GPU back ends beside their peers and targets. It needs no Ray and no network.

Every loader runs in a process of its own, and ends in finished batches on the device.
`--device cpu` checks the script where there is no GPU, but measures nothing of use.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import torch

import ingest
from actors import backends
from actors.core import library
from benchmarks import volumes
from benchmarks.gpu.training import trained_on
from benchmarks.peers import dataloader
from benchmarks.support.datasets import linked

LOADERS = {
    "torch": "ingest, torch",
    "dali": "ingest, dali",
    "cpu": "ingest, cpu",
    "dataloader": "torch DataLoader",
    "plain-dali": "hand-written DALI",
    "none": "one batch again and again",
}
TARGETS = {
    "imagenet": {"dataloader": 3, "plain-dali": 0.95, "cpu": None},
    "simclr": {"cpu": 5},
    "nnunet": {"cpu": 5},
    "resnet18": {"dataloader": None, "cpu": None, "none": None},
}
"""How many times a peer's speed the faster of our GPU back ends is to reach.

"resnet18" trains that model on ImageNet's recipe.
"""
SCALING = "cores"
"""The work that runs ImageNet's recipe in the cpu back end on 1, 2, 4 and more cores."""
_CORES = len(os.sched_getaffinity(0))
_MOST_SECONDS_EACH = 75
_NO_DALI = "not installed"


def batches(work: str, name: str, options: argparse.Namespace) -> Iterator[Any]:
    folder, size, device = options.data, options.batch_size, options.device
    if work == "resnet18":
        return trained_on(batches("imagenet", name, options), work, device)
    if name == "none":
        return repeat(torch.randn(size, 224, 224, 3, device=device).movedim(3, 1))
    if name == "dataloader":
        epoch = dataloader.build(folder, 224, size, _CORES)
    elif name == "plain-dali":
        from benchmarks.peers import dali

        epoch = dali.build(folder, 224, size, _CORES, device != "cpu")
    else:
        recipe, size = getattr(ingest.recipes, work)(), 2 if work == "nnunet" else size
        where = {} if name == "cpu" else {"device": device.split(":")[0], "placement": "trainer"}
        settings = {
            "batch_size": size,
            "steps_per_epoch": 10**6,
            "pool": ingest.Pool(name, **where),
        }
        loader = ingest.Loader(ingest.open(folder), recipe, **settings)
        return (batch["image"] for batch in loader.torch(device))
    epochs = chain.from_iterable(start() for start in repeat(epoch))
    return (images.to(device, non_blocking=True) for images, _ in epochs)


def measure(work: str, name: str, options: argparse.Namespace) -> list[float]:
    """Samples a second in each round."""
    stream, cores = batches(work, name, options), len(os.sched_getaffinity(0))

    def rate(seconds: float) -> float:
        started, samples = time.perf_counter(), 0
        while not samples or time.perf_counter() - started < seconds:
            # A batch for each core at a time, as workers that make whole batches finish together.
            samples += sum(len(next(stream)) for _ in range(cores))
        if options.device != "cpu":
            torch.cuda.synchronize()
        return samples / (time.perf_counter() - started)

    for seconds in (0, 0, options.seconds / 2):  # the start, and what was made ahead during it
        rate(seconds)
    return [rate(options.seconds) for _ in range(options.rounds)]


def in_own_process(
    work: str, name: str, folder: str, options: argparse.Namespace, cores: int = _CORES
) -> Any:
    """The rates, or why there are none: one loader's crash leaves the others' figures."""
    if name.endswith("dali") and "dali" not in backends.installed():
        return _NO_DALI
    command = [sys.executable, "-m", __spec__.name, folder, "--measure", work, name]
    command += ["--cores", str(cores)]
    for option in ("device", "rounds", "seconds", "batch_size"):
        command += [f"--{option.replace('_', '-')}", str(getattr(options, option))]
    seconds = min(_MOST_SECONDS_EACH, options.deadline - time.monotonic())
    with tempfile.TemporaryFile("w+") as printed:
        process = subprocess.Popen(command, stdout=printed, start_new_session=True)
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(seconds, 0))
        status = process.poll()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its own session: it and its workers
        process.wait()
        printed.seek(0)
        failure = "out of time" if status is None else f"failed with status {status}"
        return next((json.loads(line) for line in printed if line.startswith('{"rates')), failure)


def report(work: str, found: dict[str, Any]) -> str:
    rates = {name: result["rates"] for name, result in found.items() if isinstance(result, dict)}
    medians = {name: statistics.median(values) for name, values in rates.items()}
    best = max((medians.get(name, 0) for name in backends.BATCH_BACKENDS), default=0)
    lines = [f"## {work}\n", "| Loader | samples/s | Range | Ours is faster by | Target |"]
    lines.append("|---|---|---|---|---|")
    for name, result in found.items():
        cells = [result, "", "", ""]
        if name in rates:
            cells[:2] = (
                f"{medians[name]:,.0f}",
                f"{min(rates[name]):,.0f} to {max(rates[name]):,.0f}",
            )
        if name in rates and name in TARGETS[work] and best:
            ratio, target = best / medians[name], TARGETS[work][name]
            verdict = f"{target}×: {'met' if ratio >= target else 'missed'}" if target else ""
            cells[2:] = f"{ratio:.2f}×", verdict
        lines.append(f"| {LOADERS.get(name, name)} | {' | '.join(cells)} |")
    return "\n".join(lines)


def scaling_report(found: dict[int, Any]) -> str:
    lines = [
        "## The cpu back end by cores\n",
        "| Cores | samples/s | For each core |",
        "|---|---|---|",
    ]
    for cores, result in found.items():
        if isinstance(result, dict):
            median = statistics.median(result["rates"])
            lines.append(f"| {cores} | {median:,.0f} | {median / cores:,.0f} |")
        else:
            lines.append(f"| {cores} | {result} | |")
    return "\n".join(lines)


def measure_scaling(folder: str, options: argparse.Namespace) -> dict[int, Any]:
    counts = [1 << bits for bits in range(_CORES.bit_length())]
    return {cores: in_own_process("imagenet", "cpu", folder, options, cores) for cores in counts}


def measure_loaders(work: str, images: str, options: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, ours = images, ["torch", "dali"]
        if work == "nnunet":  # both back ends run volumes with the same kernels
            folder, ours = str(volumes.write(Path(scratch, "cases"), volumes.DISTINCT)), ["torch"]
        names = [*ours, *TARGETS[work]]
        return {name: in_own_process(work, name, folder, options) for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class folders of JPEG files")
    parser.add_argument("--device", default="cuda:0", choices=("cuda:0", "cpu"))
    parser.add_argument(
        "--work", nargs="+", default=[*TARGETS, SCALING], choices=[*TARGETS, SCALING]
    )
    parser.add_argument("--links", type=int, default=400, help="how often each file appears")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.5, help="the least for each round")
    parser.add_argument("--limit", type=float, default=330, help="the most seconds for all")
    parser.add_argument("--batch-size", type=int, default=256, help="of images; of volumes it is 2")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--cores", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
        print(json.dumps({"rates": measure(*options.measure, options)}), flush=True)
        os._exit(0)  # its workers never finish
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    options.deadline = time.monotonic() + options.limit
    card = "No GPU" if options.device == "cpu" else torch.cuda.get_device_name()
    core = "with" if library.load() else "WITHOUT"
    print(f"# {card}, {_CORES} cores, torch {torch.__version__}, {core} the compiled core\n")
    failures = []
    with linked(options.data, options.links) as images:
        for work in options.work:
            found: dict[Any, Any]
            if work == SCALING:
                table = scaling_report(found := measure_scaling(images, options))
            else:
                table = report(work, found := measure_loaders(work, images, options))
            print(table, end="\n\n", flush=True)
            failures += [why for why in found.values() if isinstance(why, str) and why != _NO_DALI]
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
