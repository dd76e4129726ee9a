"""The detection recipes beside CocoDetection and torchvision v2, in speed and in memory."""

import argparse
import json
import logging
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import count, cycle, islice, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from benchmarks.support import usage

TRAIN2017_IMAGES, TRAIN2017_OBJECTS = 118_287, 860_001
OPENERS = {
    "ingest, boxes": "import ingest; ingest.open(path, root=root)",
    "ingest, masks": "import ingest; ingest.open(path, root=root, masks=True)",
    "ingest, masks, again": "import ingest; ingest.open(path, root=root, masks=True)",
    "pycocotools": "from pycocotools.coco import COCO; COCO(path)",
}
LOADERS = {"torchvision": "CocoDetection + v2", "ours": "ingest", "alone": "ingest, `workers=0`"}


def write_copies(root: Path, images: int, path: Path, most: int | None = None) -> None:
    """Annotations for so many images: those of train2017 that have objects, again and again.

    After the `most` objects, images have none.
    """
    real = json.loads((root / "annotations/instances_train2017.json").read_text())
    objects: dict[int, list[str]] = {}
    for one in real["annotations"]:
        rest = {key: value for key, value in one.items() if key not in ("id", "image_id")}
        objects.setdefault(one["image_id"], []).append(json.dumps(rest, separators=(",", ":"))[1:])
    chosen = [*islice(cycle(one for one in real["images"] if one["id"] in objects), images)]
    listed = [image | {"id": at} for at, image in enumerate(chosen)]
    with path.open("w") as file:
        file.write(json.dumps({"images": listed, "categories": real["categories"]})[:-1])
        file.write(',"annotations":[')
        rests = ((at, rest) for at, image in enumerate(chosen) for rest in objects[image["id"]])
        for number, (at, rest) in enumerate(islice(rests, most)):
            file.write("," * bool(number) + f'{{"id":{number},"image_id":{at},{rest}')
        file.write("]}")


def ours(
    style: str, masks: bool, images: str, annotations: str, batch_size: int, workers: int | None
) -> Iterable[Any]:
    import ingest

    logging.getLogger("ingest").setLevel(logging.ERROR)  # of the images that are not repeated
    source = ingest.open(annotations, root=images, masks=masks)
    recipe, pool = ingest.recipes.detection(style=style), ingest.Pool(workers=workers)
    loader = ingest.Loader(source, recipe, batch_size=batch_size, pool=pool)
    return loader.torch("cpu", map=lambda batch: (batch["image"], batch))


def _megabytes(shared_before: int) -> float:
    """Private memory of all processes, and all shared memory: a batch in a queue is in none."""
    total = psutil.virtual_memory().shared - shared_before
    for process in usage.family():
        with suppress(OSError):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            own = (line for line in lines if line.startswith(("Pss_Anon", "Pss_File")))
            total += 1024 * sum(int(line.split()[1]) for line in own)
    return total / 1e6


def measure(name: str, style: str, masks: str, path: str, options: Any) -> list[float]:
    """Images a second, milliseconds of CPU for each, and the most megabytes seen."""
    build = ours
    if name == "torchvision":
        from benchmarks.peers.coco import build
    cores, shared = len(os.sched_getaffinity(0)), psutil.virtual_memory().shared
    folder = str(Path(options.data).resolve() / "train2017")
    workers = {"torchvision": cores, "alone": 0}.get(name)
    epoch = build(style, masks == "masks", folder, path, options.batch_size, workers)
    batches = (images for _ in count() for images, _ in epoch)
    memory: list[float] = []
    next(batches)
    usage.take(batches, options.warm_up, cores)
    speed, cost = usage.speed_and_cost(batches, options.seconds, cores)
    for _ in range(4):  # apart from the timing, which it would slow
        usage.take(batches, 0.2, cores)
        memory.append(_megabytes(shared))
    return [speed, cost, max(memory)]


def time_opening(data: Path) -> None:
    """Each in a new process, with its imports, and with an empty cache of indexes at first."""
    with TemporaryDirectory(prefix="ingest-bench-") as folder:
        path = Path(folder, "instances_all.json")
        write_copies(data, TRAIN2017_IMAGES, path, TRAIN2017_OBJECTS)
        print(f"| Opening {path.stat().st_size / 1e6:.0f} MB | Seconds | Of CPU | Peak MB |")
        print("|---" * 4 + "|")
        for name, code in OPENERS.items():
            code = f"import sys; path, root = sys.argv[1:]; {code}"
            command, started = [sys.executable, "-c", code, path, data / "train2017"], time.time()
            environment = os.environ | {"XDG_CACHE_HOME": folder}
            process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
            _, status, used = os.wait4(process.pid, 0)
            assert status == 0, name
            seconds, cpu = time.time() - started, used.ru_utime + used.ru_stime
            print(f"| {name} | {seconds:.1f} | {cpu:.1f} | {used.ru_maxrss * 1024 / 1e6:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a COCO root, with train2017 and its instances")
    parser.add_argument("--styles", nargs="+", choices=("detr", "lsj"), default=["detr"])
    parser.add_argument("--with", nargs="+", choices=("boxes", "masks"), dest="fields")
    parser.add_argument("--only", nargs="+", choices=LOADERS, default=[*LOADERS])
    parser.add_argument("--images", type=int, default=5000, help="the data is repeated to so many")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=6, help="timed, in each round")
    parser.add_argument("--warm-up", type=float, default=2, help="seconds after the first batch")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument(
        "--opening", action="store_true", help="time annotations of train2017's size"
    )
    parser.add_argument("--measure", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(measure(*options.measure, options))
        return
    if options.opening:
        time_opening(Path(options.data).resolve())
        return
    print("| Work | Loader | images/s | Range | ms of CPU each | MB | Against the first |")
    print("|---" * 7 + "|")
    with TemporaryDirectory(prefix="ingest-bench-") as folder:
        write_copies(Path(options.data), options.images, path := Path(folder, "instances_all.json"))
        for style, fields in product(options.styles, options.fields or ["boxes", "masks"]):
            runs: dict[str, list[list[float]]] = {name: [] for name in options.only}
            for _, name in product(range(options.rounds), runs):
                command = [sys.executable, "-m", __spec__.name, *sys.argv[1:]]
                command += ["--measure", name, style, fields, str(path)]
                done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
                runs[name] += [json.loads(n) for n in done.stdout.splitlines() if n[:1] == "["]
            first = statistics.median(run[0] for run in runs[options.only[0]])
            for name, found in runs.items():
                speeds, costs, memory = zip(*found, strict=True)
                speed = statistics.median(speeds)
                print(
                    f"| {style}, {fields} | {LOADERS[name]} | {speed:,.0f} | {min(speeds):,.0f} to "
                    f"{max(speeds):,.0f} | {statistics.median(costs):.1f} | {max(memory):,.0f} | "
                    + (f"{speed / first:.2f}× |" if name != options.only[0] else "|"),
                    flush=True,
                )


if __name__ == "__main__":
    main()
