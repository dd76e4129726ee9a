"""`ingest predict` beside the bare model, which has its batch in memory and writes nothing.

python -m benchmarks.predict DATA --model RUN
"""

import argparse
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import joblib
import torch

import ingest
from benchmarks.support.datasets import linked
from jobs import cli
from jobs.predict import command, torch_network
from jobs.predict.classifier import Classifier
from jobs.train.torch import models


def bare(model, batch, images, *, workers, threads):
    def work(_):
        torch.set_num_threads(threads)
        with torch.inference_mode():
            for _ in range(steps):
                model(batch)

    steps, started = max(1, images // len(batch) // workers), time.perf_counter()
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(work, range(workers)))
    return steps * workers * len(batch) / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class folders of photographs")
    parser.add_argument("--model", required=True, help="the --output of `ingest train`")
    parser.add_argument("--times", type=int, default=3, help="that each file is linked")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    saved, cores = Classifier.read(options.model), joblib.cpu_count()
    plain = models.classifier(saved.model, len(saved.classes), saved.size).eval()
    tuned = torch_network.network(saved, "cpu")
    batch = torch.randn(32, 3, saved.size, saved.size)
    small = batch[: command.BATCH_SIZES["cpu"]].contiguous(memory_format=torch.channels_last)
    with linked(options.data, options.times) as data, tempfile.TemporaryDirectory() as out:
        words = ["predict", data, f"{out}/out.csv", "--model", options.model, "--device", "cpu"]
        asked = cli._parser().parse_args(words)
        images = len(ingest.open(data))
        entries = {
            "ingest predict": lambda: command.run(asked)["images_per_second"],
            "bare model, batches of 32": lambda: bare(
                plain, batch, images // 3, workers=1, threads=cores
            ),
            "bare model, tuned as predict tunes it": lambda: bare(
                tuned, small, images, workers=cores, threads=1
            ),
        }
        rates = {name: [] for name in entries}
        for _ in range(options.rounds):
            for name, measure in entries.items():
                rates[name].append(measure())
                print(f"{name}: {rates[name][-1]:.1f}", file=sys.stderr)
    ours = statistics.median(rates["ingest predict"])
    print(f"{saved.model}, {images} images, {cores} cores")
    for name, found in rates.items():
        rate, rounds = statistics.median(found), " ".join(f"{value:.1f}" for value in found)
        print(f"{name:40}{rate:7.1f} images/s ({rounds}); predict has {ours / rate:.0%} of that")


if __name__ == "__main__":
    main()
