"""Peak memory of all our processes together, on inputs near the limits, with two workers.

    python -m benchmarks.memory [CASE …] [--folder DIR]

Each case runs in processes of its own, which are ended at a cap on memory or time. PSS counts
shared pages once, and is held to the budget. RSS counts them in every process.
"""

import argparse
import contextlib
import gzip
import io
import json
import os
import shutil
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

BUDGET, CAP = 2.5e9, 7e9
SIDE = 14_100  # 198.8 megapixels


def picture(height, width, ending, *, noise=0, flags=()):
    """A gradient, whose first `noise` rows do not compress."""
    pixels = np.empty((height, width, 3), np.uint8)
    pixels[:] = (np.arange(height) % 251)[:, None, None]
    pixels[:noise] = np.random.default_rng(0).integers(0, 256, (noise, width, 3), np.uint8)
    return cv2.imencode(ending, pixels, flags)[1].tobytes()


def images(count, *sides, ending=".png", first=0, **options):
    def write(folder):
        (folder / "a").mkdir(exist_ok=True)
        paths = [folder / "a" / f"{first + number:05}{ending}" for number in range(count)]
        paths[0].write_bytes(picture(*sides, ending, **options))
        for path in paths[1:]:
            os.link(paths[0], path)

    return write


def small_then_large(folder):
    images(300, 32, 32, ending=".jpg")(folder)
    images(60, 3000, 4000, ending=".jpg", first=300)(folder)


def pairs(folder):
    for name, pixels in ("images", (SIDE, SIDE, 3)), ("masks", (SIDE, SIDE)):
        (folder / name).mkdir()
        cv2.imwrite(str(folder / name / "0.png"), np.ones(pixels, np.uint8))
        for number in range(1, 4):
            os.link(folder / name / "0.png", folder / name / f"{number}.png")


def shards(folder):
    """96 row groups of 48 MiB once unpacked: more than the shuffle holds."""
    table = pa.table({"image": [picture(256, 256, ".bmp")] * 256, "label": np.arange(256) % 7})
    pq.write_table(table, file := io.BytesIO(), compression="zstd", use_dictionary=False)
    for number in range(96):
        (folder / f"train-{number:05}-of-00096.parquet").write_bytes(file.getvalue())


def manifest(folder):
    """Two million rows over 2,000 files."""
    images(2000, 32, 32, ending=".jpg")(folder)
    with open(folder / "list.csv", "w") as file:
        file.write("path,label,site\n")
        file.writelines(f"a/{n % 2000:05}.jpg,c{n % 1000},s{n % 9}\n" for n in range(2_000_000))


def many_files(folder):
    """200,000 files, of which a report excludes half, by names from another location."""
    (data := folder / "set").mkdir()
    for first in range(0, 200_000, 50_000):  # a file may have only so many links
        images(50_000, 8, 8, ending=".jpg", first=first)(data)
    bad = [{"name": f"/elsewhere/set/a/{n:05}.jpg"} for n in range(0, 200_000, 2)]
    (folder / "report.json").write_text(json.dumps({"location": "/elsewhere/set", "bad": bad}))


def swelling(folder):
    """Small files that would unpack to gigabytes."""
    rows = pa.array(np.zeros(200_000, np.int32))
    image = pa.DictionaryArray.from_arrays(rows, [picture(300, 300, ".bmp")])
    pq.write_table(pa.table({"image": image}), folder / "one.parquet", store_schema=False)
    (folder / "wide.csv").write_text("path" + ",c" * 5_000_000 + "\n" + "0.png\n" * 1000)
    keys = (f'{{"path": "0.png", "{n}": 0}}\n' for n in range(200_000))
    (folder / "keys.jsonl").write_text("".join(keys))
    (folder / "deep.jsonl").write_text('{"path": ' + "[" * 10_000_000)
    header = tarfile.TarInfo("././@LongLink")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 3 << 30
    more = gzip.compress(b"a" * (1 << 24)) * 192
    (folder / "name.tar.gz").write_bytes(gzip.compress(header.tobuf(tarfile.GNU_FORMAT)) + more)


def volumes(folder):
    from benchmarks.volumes import write

    write(folder / "cases", 120)


DATA = {
    "pngs": images(4, SIDE, SIDE),
    "noisy-pngs": images(4, SIDE, SIDE, noise=9000),
    "medium-pngs": images(16, 6800, 6800),
    "jpegs": images(4, SIDE, SIDE, ending=".jpg"),
    "noisy-jpegs": images(4, SIDE, SIDE, ending=".jpg", noise=SIDE),
    "webps": images(4, 8500, 8500, ending=".webp", flags=(cv2.IMWRITE_WEBP_QUALITY, 50)),
    "files": images(128, 4000, 4000, ending=".bmp"),
    "growing": small_then_large,
    "pairs": pairs,
    "shards": shards,
    "manifest": manifest,
    "many-files": many_files,
    "swelling": swelling,
    "volumes": volumes,
}
TRAIN, EVAL = "recipes.imagenet()", "recipes.imagenet(train=False)"
EXCLUDING = "data + '/set', exclude=data + '/report.json'"
PERMUTED = "source.select(np.random.default_rng(0).permutation(len(source)))"


def loader(recipe, batch, source="source", steps=None, opened="data"):
    return [
        "-c",
        "import itertools, sys, ingest, numpy as np\n"
        f"data = sys.argv[1]\nsource = ingest.open({opened})\n"
        f"with ingest.Loader({source}, ingest.{recipe}, batch_size={batch}) as loader:\n"
        f"    for batch in itertools.islice(loader, {steps}): pass",
        "{data}",
    ]


def refused(name):
    return [
        "-c",
        "import sys, ingest\n"
        "try: sys.exit(f'opened {{len(ingest.open(sys.argv[1]))}} samples')\n"
        "except ingest.SourceError as error: assert 'limit' in str(error), error",
        "{data}/" + name,
    ]


def command(name, *flags):
    return ["-m", "jobs", name, "{data}", *flags]


CASES = {
    "pngs-train": ("pngs", loader(TRAIN, 2)),
    "pngs-eval": ("pngs", loader(EVAL, 2)),
    "pngs-simclr": ("pngs", loader("recipes.simclr()", 2)),
    "pngs-check": ("pngs", command("check")),
    "pngs-pack": ("pngs", command("pack", "{out}", "--max-side", "512")),
    "pngs-preview": ("pngs", command("preview", "--output", "{out}/sheet.png")),
    "noisy-pngs-eval": ("noisy-pngs", loader(EVAL, 2)),
    "noisy-pngs-check": ("noisy-pngs", command("check")),
    "noisy-pngs-pack": ("noisy-pngs", command("pack", "{out}")),
    "noisy-pngs-shrink": ("noisy-pngs", command("pack", "{out}", "--max-side", "512")),
    "medium-pngs-eval": ("medium-pngs", loader(EVAL, 4)),
    "jpegs-eval": ("jpegs", loader(EVAL, 2)),
    "jpegs-pack": ("jpegs", command("pack", "{out}")),
    "noisy-jpegs-pack": ("noisy-jpegs", command("pack", "{out}")),
    "webps-eval": ("webps", loader(EVAL, 2)),
    "pairs-train": ("pairs", loader("recipes.ade20k()", 2)),
    "pairs-check": ("pairs", command("check")),
    "pairs-shrink": ("pairs", command("pack", "{out}", "--max-side", "512")),
    "files-train": ("files", loader(TRAIN, 64)),
    "files-check": ("files", command("check")),
    "files-pack": ("files", command("pack", "{out}")),
    "growing-uncropped": ("growing", loader("Recipe([], train=False)", 1)),
    "shards-train": ("shards", loader(TRAIN, 64, steps=150)),
    "shards-permuted-train": ("shards", loader(TRAIN, 64, PERMUTED, 150)),
    "shards-permuted-eval": ("shards", loader(EVAL, 256, PERMUTED, 3)),
    "volumes-train": ("volumes", loader("recipes.nnunet()", 2, steps=40, opened="data + '/cases'")),
    "csv-train": ("manifest", loader(TRAIN, 64, steps=20, opened="data + '/list.csv'")),
    "exclude-train": ("many-files", loader(TRAIN, 64, steps=20, opened=EXCLUDING)),
    "dictionary-train": ("swelling", loader(TRAIN, 64, steps=20, opened="data + '/one.parquet'")),
    "wide-csv": ("swelling", refused("wide.csv")),
    "new-keys": ("swelling", refused("keys.jsonl")),
    "deep-json": ("swelling", refused("deep.jsonl")),
    "long-name": ("swelling", refused("name.tar.gz")),
}


def measure(arguments, seconds):
    """Peak PSS and RSS, the seconds taken, and what went wrong."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    with tempfile.TemporaryFile() as output:
        root = psutil.Popen(
            [sys.executable, *arguments],
            stdout=output,
            stderr=output,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        started, peak, problem = time.time(), np.zeros(2), ""
        while root.poll() is None and not problem:
            family, now = [root], np.zeros(2)
            with contextlib.suppress(psutil.Error):
                family += root.children(recursive=True)
            for process in family:
                with contextlib.suppress(psutil.Error):
                    info = process.memory_full_info()
                    now += info.pss, info.rss
            peak = np.maximum(peak, now)
            if now[0] > CAP or time.time() - started > seconds:
                problem = "ended at the cap on " + ("memory" if now[0] > CAP else "time")
                for process in family:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
            time.sleep(0.1)
        if root.wait() and not problem:
            output.seek(0)
            problem = "failed: " + output.read().decode(errors="replace").strip()[-300:]
    return *peak, time.time() - started, problem or "over the budget" * bool(peak[0] > BUDGET)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--folder", type=Path, help="keeps the inputs for the next run")
    parser.add_argument("--seconds", type=float, default=300, help="the cap for each case")
    options, problems = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as scratch:
        print(f"{'case':24}{'PSS GB':>8}{'RSS GB':>8}{'s':>6}")
        for name in options.cases or CASES:
            kind, arguments = CASES[name]
            data, out = (options.folder or Path(scratch)) / kind, Path(scratch, "out")
            if not data.exists():
                (partial := data.with_suffix(".partial")).mkdir(parents=True)
                DATA[kind](partial)
                partial.rename(data)
            arguments = [argument.format(data=data, out=out) for argument in arguments]
            pss, rss, seconds, problem = measure(arguments, options.seconds)
            print(f"{name:24}{pss / 1e9:8.2f}{rss / 1e9:8.2f}{seconds:6.0f}  {problem}", flush=True)
            shutil.rmtree(out, ignore_errors=True)
            problems += bool(problem)
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
