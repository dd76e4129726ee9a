"""Folders like those that `ingest train` leaves, made without training."""

import argparse
import io
import json
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from jobs.flags.output import output_from
from jobs.train import checkpoints, command
from jobs.train.torch import timm_models

TINY, CLASSES = "timm/test_resnet.r160_in1k", ["=cmd()", 'a,"b"', "-1", "<b>é"]


def write_run(folder, name=TINY, size=32, seed=0, multi_label=False):
    """A run's folder with random weights, and its model."""
    torch.manual_seed(seed)
    model = timm_models.create(name, pretrained=False, size=size, num_classes=4)
    with torch.no_grad():
        for _ in range(3):  # gives batch norm statistics to fold
            model(torch.randn(8, 3, size, size))
    torch.save(model.state_dict(), weights := io.BytesIO())
    job = SimpleNamespace(framework="torch", model=name, recipe="imagenet", mode=None, size=size)
    job.classes, job.preprocessing = CLASSES, timm_models.preprocessing(model, size)
    job.multi_label, job.ignores_zero, job.keeps_its_samples = multi_label, False, False
    job.inputs = {}
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in checkpoints.best_files(job, weights.getvalue(), {"epoch": 1}).items():
        (folder / file).write_bytes(content)
    return model.eval()


def job_for(data, *flags, output=None):
    """What `ingest train` would launch."""
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    command.add_arguments(parser)
    options = parser.parse_args([*map(str, (data, *flags))])
    return command._job(options, "torch", output_from(options, str(output or data.parent / "run")))


def noise(path, seed, tint=(1, 1, 1)):
    pixels = np.random.default_rng(seed).integers(0, 256, (16, 16, 3)) * np.array(tint)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)
    return path


def write_classes(folder, seeds):
    for seed in seeds:
        noise(folder / "ab"[seed % 2] / f"{seed}.png", seed)
    return folder


def write_pairs(folder, values, seeds):
    """Each map has a stripe of each value."""
    (folder / "masks").mkdir(parents=True)
    for seed in seeds:
        noise(folder / f"images/{seed}.png", seed)
        stripes = np.uint8(values)[np.arange(16) * len(values) // 16]
        Image.fromarray(np.tile(stripes, (16, 1))).save(folder / f"masks/{seed}.png")
    return folder


def write_tagged(folder, count):
    """A manifest in which an image's tags say which of its channels are lit."""
    rows = []
    for number in range(count):
        red, blue = number % 2, number // 2 % 2
        name = noise(folder / f"{number}.png", number, (red, 0.3, blue)).name
        rows.append({"path": name, "label": ["photo"] + ["red"] * red + ["blue"] * blue})
    (folder / "tags.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "tags.jsonl"
