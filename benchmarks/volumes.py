"""128³ patches from volumes of BraTS's size, beside MONAI."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np

import ingest
from benchmarks.compare import rate, table
from benchmarks.costs import peak_memory
from benchmarks.peers import volumes
from ingest.medical.config import Config

SIDES, DISTINCT = (155, 240, 240), 4


def write(folder: Path, cases: int) -> Path:
    """Noise with a tumour of three nested classes. Most cases are links."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for case in range(DISTINCT):
        distance = sum(
            (axis - rng.integers(50, 100)) ** 2 for axis in np.indices(SIDES, sparse=True)
        )
        labels = 3 - np.digitize(distance, [10**2, 20**2, 30**2])
        np.save(folder / f"{case}_y.npy", labels.astype(np.uint8)[..., None])
        np.save(folder / f"{case}_x.npy", rng.standard_normal((*SIDES, 4), np.float32))
    for case in range(DISTINCT, cases):
        for kind in "xy":
            os.link(folder / f"{case % DISTINCT}_{kind}.npy", folder / f"{case}_{kind}.npy")
    (folder / "config.pkl").write_bytes(Config([*volumes.PATCH], [1, 1, 1], 4, 4).pickled())
    return folder


def loader_of(folder: Path, **options: int) -> ingest.Loader:
    return ingest.Loader(ingest.open(folder), ingest.recipes.nnunet(), batch_size=2, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=6, help="timed, in each round")
    parser.add_argument("--no-memory", action="store_true", help="leave out the peak memory")
    options, cores = parser.parse_args(), len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory(prefix="ingest-bench-") as scratch:
        few = write(Path(scratch, "12"), 12)
        for folder in () if options.no_memory else (few, write(Path(scratch, "120"), 120)):
            with loader_of(folder, steps_per_epoch=120) as loader:
                print(f"{folder.name} cases: peak PSS {peak_memory(loader):,.0f} MiB")
        with loader_of(few, steps_per_epoch=40) as loader:
            epochs = {
                "ingest": lambda: ((batch["image"], batch["label"]) for batch in loader),
                "MONAI PersistentDataset": volumes.with_monai(few, 2, cores),
            }
            rates: dict[str, list[float]] = {name: [] for name in epochs}
            for _ in range(options.rounds):
                for name, epoch in epochs.items():
                    rate(epoch, 0)  # uses up what it has prefetched
                    rates[name].append(rate(epoch, options.seconds))
        print(table(rates, digits=1))


if __name__ == "__main__":
    main()
