"""Folders like those that `ingest train` leaves, made without training."""

import io
from types import SimpleNamespace

import torch

from jobs.outputs import Output
from jobs.training import checkpoints, timm_models

TINY, CLASSES = "timm/test_resnet.r160_in1k", ["=cmd()", 'a,"b"', "-1", "<b>é"]


def write_run(folder, name=TINY, size=32, seed=0):
    """A run's folder with random weights, and its model."""
    torch.manual_seed(seed)
    model = timm_models.create(name, pretrained=False, size=size, num_classes=4)
    with torch.no_grad():
        for _ in range(3):  # gives batch norm statistics to fold
            model(torch.randn(8, 3, size, size))
    torch.save(model.state_dict(), weights := io.BytesIO())
    job = SimpleNamespace(framework="torch", model=name, recipe="imagenet", mode=None, size=size)
    job.classes, job.preprocessing = CLASSES, timm_models.preprocessing(model, size)
    folder.mkdir(parents=True, exist_ok=True)
    checkpoints.keep_best(Output.at(str(folder)), job, weights.getvalue(), {"epoch": 1})
    return model.eval()
