"""The commands, with aspect-ratio buckets."""

import numpy as np
import pytest
from PIL import Image

import ingest
from jobs.cli import main

SIZES = [(300, 100), (200, 100), (128, 128), (100, 100), (100, 110), (64, 256)]
"""Widths and heights. `--buckets 128` has the shapes 64×256, 128×128 and 256×64."""


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for number, size in enumerate(SIZES):
        Image.new("RGB", size, (40 * number, 0, 0)).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(f"Picture number {number}.")
    return folder


def test_check_says_how_the_buckets_fill(folder, cli, capfd):
    (split,) = cli("check", folder, "--buckets", 128)["splits"].values()
    wide, square, tall = split["buckets"]
    assert [b["shape"] for b in split["buckets"]] == [[64, 256], [128, 128], [256, 64]]
    assert [(b["samples"], b["enlarged"]) for b in (wide, square, tall)] == [(2, 1), (3, 2), (1, 0)]
    assert (wide["cropped"], wide["most_cropped"], tall["cropped"]) == (0.375, 0.5, 0)
    assert main(["check", str(folder), "--buckets", "128"]) == 0
    assert "64 high, 256 wide: 2 samples, 38% cropped away (50% at most)" in capfd.readouterr().out


def test_check_puts_each_image_through_its_bucket(folder, cli):
    results = cli("check", folder, "--recipe", "text_to_image", "--buckets", 128)["results"]
    assert results == {"float32 3x64x256": 2, "float32 3x128x128": 3, "float32 3x256x64": 1}


def test_preview_shows_all_shapes_or_one_step(folder, cli, tmp_path):
    preview = "preview", folder, "--recipe", "text_to_image", "--output", tmp_path / "sheet.png"
    assert cli(*preview, "--size", 128)["index"] == [*range(len(SIZES))]
    recipe, shapes = ingest.recipes.text_to_image(), ingest.buckets(128)
    with ingest.Loader(ingest.open(folder), recipe, batch_size=2, buckets=shapes) as loader:
        # The bucket that cannot fill a step is filled up with a copy, which training sees too.
        steps = [np.resize(batch["index"][batch["mask"]], 2).tolist() for batch in loader]
    for step, ids in enumerate(steps):
        assert cli(*preview, "--size", 128, "--batch-size", 2, "--step", step)["index"] == ids


def test_bench_takes_buckets(folder, cli):
    small = "--size", 64, "--batch-size", 2, "--steps", 2, "--rounds", 1, "--decode-workers", 0
    assert cli("bench", folder, "--recipe", "text_to_image", *small)["images_per_second"] > 0
