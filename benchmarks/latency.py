"""How long a trainer waits at the start, at seeks and between epochs; and the cost of a pause."""

import argparse
import statistics
import time
from collections.abc import Callable
from itertools import islice

import ingest
from benchmarks.support.datasets import linked

BATCH_SIZE = 64
STEP_SECONDS = 0.15  # a trainer that two cores can keep fed
ROUNDS = 5


def first_batch(loader: ingest.Loader) -> float:
    started = time.perf_counter()
    next(iter(loader))
    return time.perf_counter() - started


def report(name: str, measure: Callable[[int], float]) -> None:
    values = [measure(turn) for turn in range(ROUNDS)]
    print(f"| {name} | {statistics.median(values):.2f} s | at most {max(values):.2f} s |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class folders of JPEG files")
    with linked(parser.parse_args().data, 20) as folder:
        source, recipe = ingest.open(folder), ingest.recipes.imagenet()

        def fresh(turn: int, **options: int) -> float:
            time.sleep(1)  # lets the last loader's tasks end
            with ingest.Loader(source, recipe, batch_size=BATCH_SIZE, **options) as loader:
                if options:
                    loader.load_state_dict(
                        {**loader.state_dict(), "step": 100_000, "position": 100_000 * BATCH_SIZE}
                    )
                return first_batch(loader)

        print(f"| The process's first batch | {fresh(0):.1f} s | |")
        report("A further loader's first batch", fresh)
        report("After a resume at step 100,000", lambda turn: fresh(turn, steps_per_epoch=10**6))
        with ingest.Loader(source, recipe, batch_size=BATCH_SIZE) as loader:

            def after_break(turn: int) -> float:
                for _ in islice(loader, 12):
                    pass
                return first_batch(loader)

            report("After a `break`", after_break)
            boundaries, ordinary = [], []
            clock = time.perf_counter()
            for _ in range(ROUNDS + 1):
                steps = []
                for _ in loader:
                    time.sleep(STEP_SECONDS)
                    steps.append(time.perf_counter() - clock)
                    clock = time.perf_counter()
                boundaries.append(steps[0])
                ordinary += steps[1:]
            ratio = max(boundaries[1:]) / statistics.median(ordinary)
            print(f"| An epoch's first step, in ordinary steps | | at most {ratio:.2f} |")
            time.sleep(3)
            used = time.process_time()
            time.sleep(10)
            print(f"| A paused loader | {(time.process_time() - used) / 10:.1%} of a core | |")


if __name__ == "__main__":
    main()
