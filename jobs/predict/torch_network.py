"""A trained torch classifier, made ready to predict."""

import io
from contextlib import suppress

import numpy as np
import torch
from torch.fx.experimental.optimization import fuse

from jobs.predict.classifier import Classifier, Network
from jobs.train.torch import models


def network(saved: Classifier, device: str) -> torch.nn.Module:
    model = models.classifier(saved.model, len(saved.classes), saved.size)
    model.load_state_dict(torch.load(io.BytesIO(saved.weights), "cpu", weights_only=True))
    model.eval().requires_grad_(False)
    # Folds batch norm into the convolutions. A model that cannot be traced runs as it is.
    if any(type(layer) is torch.nn.BatchNorm2d for layer in model.modules()):
        with suppress(Exception):
            model = fuse(model)
    models.put_channels_last(model)
    return model.to(device)


def load(saved: Classifier, device: str) -> Network:
    model = network(saved, device)

    def logits(images: torch.Tensor) -> np.ndarray:
        if device == "cpu":
            torch.set_num_threads(1)  # sums then have one order, on any number of workers
        with torch.inference_mode():
            return np.asarray(model(images.permute(0, 3, 1, 2)).cpu().numpy())

    return logits
