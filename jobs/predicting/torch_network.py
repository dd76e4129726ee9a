"""A trained torch classifier, made ready to predict."""

import io
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch.fx.experimental.optimization import fuse

import ingest
from jobs.predicting.classifier import Answer, Classifier, Network
from jobs.training import torch_models


def network(saved: Classifier, device: str) -> torch.nn.Module:
    model = torch_models.classifier(saved.model, len(saved.classes), saved.size)
    model.load_state_dict(torch.load(io.BytesIO(saved.weights), "cpu", weights_only=True))
    model.eval().requires_grad_(False)
    # Folds batch norm into the convolutions. A model that cannot be traced runs as it is.
    if any(type(layer) is torch.nn.BatchNorm2d for layer in model.modules()):
        with suppress(Exception):
            model = fuse(model)
    torch_models.put_channels_last(model)
    return model.to(device)


def load(saved: Classifier, device: str) -> Network:
    model = network(saved, device)

    def answers(loader: ingest.Loader) -> Iterator[Answer]:
        if device == "cpu":
            torch.set_num_threads(1)  # sums then have one order, on any number of workers
        for batch in loader.torch(device):
            with torch.inference_mode():
                logits = model(batch["image"].permute(0, 3, 1, 2))
            yield batch["index"].cpu().numpy(), logits.cpu().numpy()

    return answers
