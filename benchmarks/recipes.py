"""The segmentation recipes, each beside its usual pipeline."""

import argparse
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import ingest
from benchmarks.compare import in_turns
from benchmarks.peers import Epoch, segmentation
from benchmarks.peers.ours import pair_of

CASES = ("ade20k", "spade")


def segmenting(name: str, data: Path, stack: ExitStack) -> dict[str, Epoch]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ingest-bench-")))
    for kind, stored in (("images", "images"), ("masks", "annotations")):
        (folder / kind).mkdir()
        for path in data.glob(f"ade20k/*/{stored}/*/*"):
            for number in range(12 if name == "ade20k" else 32):
                (folder / kind / f"{number}_{path.name}").symlink_to(path)
    theirs = segmentation.build(name, str(folder), 16, len(os.sched_getaffinity(0)))
    next(iter(theirs()))
    loader = ingest.Loader(ingest.open(folder), getattr(ingest.recipes, name)(), batch_size=16)
    view = stack.enter_context(loader).torch("cpu", map=pair_of)
    return {f"ingest {name}": lambda: view, "Pillow under a DataLoader": theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder of test data")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    for name in options.only:
        with ExitStack() as stack:
            print(in_turns(segmenting(name, Path(options.data).resolve(), stack), options.rounds))


if __name__ == "__main__":
    main()
