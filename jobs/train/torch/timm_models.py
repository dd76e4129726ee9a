"""timm's classifiers: the published weights, their preprocessing, and a first last layer."""

from typing import Any

import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from ingest import ConfigError
from ingest.tools import require_extra
from jobs.flags.values import did_you_mean

PREFIX = "timm/"
_PREPROCESSING = ("input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode")
_RIDGE = 0.02


def create(name: str, *, pretrained: bool, size: int | None = None, **options: Any) -> Any:
    """Creates one of timm's own architectures. The name never leads to a repository or folder."""
    require_extra("timm", f"--model {name}")
    import timm

    known = name.removeprefix(PREFIX)
    try:
        config = timm.get_pretrained_cfg(known, allow_unregistered=False)
    except RuntimeError:
        others = timm.list_pretrained() if "." in known else timm.list_models()
        hint = did_you_mean(known, others, PREFIX)
        raise ConfigError(f"--model {name} is not one of timm's{hint}") from None
    if size and config and config.fixed_input_size and size != config.input_size[-1]:
        options["img_size"] = size
    return timm.create_model(known, pretrained=pretrained, **options)


def preprocessing(model: Any, size: int | None) -> dict[str, Any]:
    """Returns what `ingest.recipes.pretrained` needs, as JSON data."""
    import timm

    config = timm.data.resolve_model_data_config(model)
    if size and size != config["input_size"][-1]:
        config["input_size"] = config["input_size"][0], size, size
    values = ((name, config[name]) for name in _PREPROCESSING)
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values}


def fit_head(head: torch.nn.Linear, features: torch.Tensor, labels: torch.Tensor) -> None:
    """Fits the last layer by logistic regression, on features scaled so that one penalty suits all.

    `labels` are class ids, or rows of tags.
    """
    mean = features.mean(0)
    spread = (features - mean).square().sum(1).mean().sqrt().clamp(min=1e-6)
    features = (features - mean) / spread
    weight, bias = (torch.zeros_like(p, requires_grad=True) for p in (head.weight, head.bias))
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        logits = features @ weight.T + bias
        if labels.ndim == 2:
            total = binary_cross_entropy_with_logits(logits, labels, reduction="sum") / len(labels)
        else:
            total = cross_entropy(logits, labels)
        total = total + _RIDGE / 2 * (weight.square().sum() + bias.square().sum()) / len(labels)
        total.backward()
        return total

    optimizer.step(loss)
    with torch.no_grad():
        head.weight.copy_(weight / spread)
        head.bias.copy_(bias - head.weight @ mean)
