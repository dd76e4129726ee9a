"""The benchmark must judge rightly, and its peers must do the work that they are timed on."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image

from benchmarks.peers import threads
from benchmarks.support import reports
from benchmarks.support.reports import Rounds
from tests.support.environments import environment_with
from tests.support.processes import REPOSITORY, run


def test_a_target_counts_the_fastest_peer_by_its_median():
    simclr = {
        "ours": Rounds("ingest", [990, 1000, 5000]),
        "tfdata": Rounds("tf.data", [100, 100, 900]),
        "grain": Rounds("Grain", [500, 500, 500]),
    }
    randaugment = {"ours": Rounds("ingest", [900]), "timm": Rounds("timm", [300])}
    table = reports.targets({"simclr": simclr, "randaugment": randaugment})
    assert table.splitlines()[2:] == [
        "| simclr | ingest | Grain | 2.00× | 3×: **missed** |",
        "| randaugment | ingest | timm | 3.00× | 3×: met |",
    ]


def test_the_chart_shows_each_loader_with_its_median(tmp_path):
    results = [Rounds("ingest", [1200, 1234, 1300]), Rounds("Grain", [567])]
    reports.chart(results, tmp_path / "speed.svg")
    drawing = (tmp_path / "speed.svg").read_text()
    assert all(f"<!-- {text} -->" in drawing for text in ("ingest", "1,234", "Grain", "567"))


def test_a_peer_that_stops_below_its_crop_still_gets_that_crop(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(150, 200, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path := tmp_path / "noise.jpg", subsampling=0)
    for seed in range(10):
        window = threads.random_window(150, 200, np.random.default_rng(seed))
        (crop,) = threads._crops(path, 1, np.random.default_rng(seed))
        assert np.array_equal(crop, np.array(Image.open(path))[window])


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_make_gpu_needs_only_the_manuals_packages_and_fails_on_a_skip(data, tmp_path):
    manual = (REPOSITORY / "docs/gpu.md").read_text()
    listed = re.search(r"pip install ([^`']*)make gpu", manual)[1].replace("\\", "").split()
    python = environment_with(listed, tmp_path / "venv") / "python"
    for name in ("actors", "benchmarks", "ingest", "tests"):
        shutil.copytree(REPOSITORY / name, tmp_path / name)
    for name in ("hatch_build.py", "pyproject.toml"):
        shutil.copy(REPOSITORY / name, tmp_path)
    flags = ["--device", "cpu", "--links", 1, "--rounds", 1, "--seconds", 0, "--batch-size", 4]
    command = ["benchmarks/gpu.sh", data / "imagenet", *flags]
    options = {"cwd": tmp_path, "timeout": 600, "PYTHON": str(python), "PYTHONPATH": ""}

    run(*command, TESTS="trial_passes and cpu", **options)
    report = (tmp_path / "build/gpu/report.md").read_text()
    assert len(re.findall(r"\| ingest, (torch|cpu) \| [\d,]+ \|", report)) == 8
    assert re.search(r"\| Cores \|.*\n.*\n\| 1 \| [\d,]+ \| [\d,]+ \|", report)
    assert "| RandAugment |" in report and "1 passed" in report and "DALI is not" in report

    # Without its data, a test skips.
    options |= {"TESTS": "costs_one_image and cpu", "INGEST_TEST_DATA": "", "CI": ""}
    assert "1 skipped" in run(*command, "--work", "simclr", status=1, **options).stdout
