"""Training with torch and DDP."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import ray.train.torch
import torch
import torch.distributed as dist
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize
from torch.nn.parallel import DistributedDataParallel

import ingest
from ingest import ConfigError
from ingest.tools import derive_seed
from jobs.train.job import TEMPERATURE, WEIGHT_DECAY, Job
from jobs.train.torch import models, rendezvous, timm_models

Tensors = dict[str, Any]
_OPTIMIZER = "optimizer.pt"
_HEAD_FACTOR = 10  # a new last layer learns this much faster than pretrained ones


class TorchEngine:
    WEIGHTS = "model.pt"

    def __init__(self, job: Job) -> None:
        self._job, self._device = job, ray.train.torch.get_device()
        torch.manual_seed(derive_seed(job.seed))
        self._model = _initial_model(job).to(self._device)
        # bfloat16 needs no scaling of the loss, so a checkpoint holds nothing more.
        self._is_mixed = self._device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        if self._device.type == "cuda" or job.is_pretrained:
            models.put_channels_last(self._model)
        if self._device.type == "cpu" and job.is_pretrained:
            torch.set_num_threads(_share_of_the_node())
        self._optimizer = torch.optim.AdamW(_groups(job, self._model), weight_decay=WEIGHT_DECAY)
        # This setting also keeps DDP from regrouping its buckets after the first step, which
        # would make a resumed run sum gradients in another order than an undisturbed one.
        self._parallel = DistributedDataParallel(self._model, find_unused_parameters=True)

    @staticmethod
    def check(job: Job) -> None:
        if job.task == "volume":
            _initial_model(job)
            return
        try:
            # One image is enough to find a size that is too small; batch norm needs two.
            with torch.no_grad():
                shape = (
                    job.preprocessing["input_size"] if job.preprocessing else (3, *[job.size] * 2)
                )
                _initial_model(job)(torch.zeros(min(job.batch_size, 2), *shape))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise ConfigError(
                f"--model {job.model} cannot train with --size {job.size} "
                f"and --batch-size {job.batch_size}: {error}"
            ) from None

    @staticmethod
    def ray_trainer(*arguments: Any, use_gpu: bool, **options: Any) -> Any:
        config = rendezvous.RendezvousConfig(backend="nccl" if use_gpu else "gloo")
        return ray.train.torch.TorchTrainer(*arguments, torch_config=config, **options)

    def batches(self, loader: ingest.Loader) -> Iterable[Tensors]:
        return loader.torch(self._device)

    def step(self, batch: Tensors, learning_rate: float, seed: int) -> torch.Tensor:
        torch.manual_seed(seed)
        self._model.train()
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate * group.get("factor", 1)
        losses = self._losses(batch) * batch["mask"]
        self._optimizer.zero_grad()
        (losses.sum() / (self._job.global_batch / dist.get_world_size())).backward()
        self._optimizer.step()
        return torch.stack([losses.detach().sum(), batch["mask"].sum()]).double()

    def _run(self, model: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._is_mixed):
            outputs: torch.Tensor = model(images)
        return outputs.float()

    def _losses(self, batch: Tensors) -> torch.Tensor:
        if self._job.task == "contrast":
            return _contrastive(
                self._run(self._parallel, torch.cat(batch["image"].chunk(2, 1))), batch["mask"]
            )
        if self._job.task == "volume":
            return _dice_and_entropy(self._run(self._parallel, batch["image"]), batch["label"])
        labels = self._labels(batch)
        logits = self._run(self._parallel, batch["image"])
        if self._job.multi_label:
            return binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1)
        losses = cross_entropy(logits, labels, reduction="none")
        if self._job.task == "classify":
            return losses
        return losses.sum((1, 2)) / (labels >= 0).sum((1, 2)).clamp(min=1)

    def _labels(self, batch: Tensors) -> torch.Tensor:
        """Returns rows of tags, or class ids with -100 for those that the loss ignores."""
        labels = batch["label"]
        if self._job.multi_label:
            return labels.float()
        if labels.is_floating_point():
            labels = torch.where(labels.any(1), labels.argmax(1), -1)
        return labels.masked_fill((labels < 0) | (labels >= len(self._job.classes)), -100)

    def fit_head(self, loader: ingest.Loader) -> None:
        """Fits the new last layer alone, so that its first gradients do not spoil the others."""
        model: Any = self._model.eval()
        if not isinstance(head := model.get_classifier(), torch.nn.Linear) or head.bias is None:
            return
        width = len(self._job.classes) if self._job.multi_label else 1
        table = torch.zeros(len(loader.source), width + head.in_features, device=self._device)
        with torch.no_grad():
            for batch in self.batches(loader):
                found = model.forward_head(model.forward_features(batch["image"]), pre_logits=True)
                # Adding 1 tells a label from the zeros of a sample that was not read.
                rows = torch.cat([self._labels(batch).view(-1, width) + 1, found.flatten(1)], 1)
                table[batch["index"][batch["mask"]]] = rows[batch["mask"]]
        dist.all_reduce(table)
        if len(table := table[table[:, 0] > 0]):
            labels = table[:, :width] - 1
            labels = labels if self._job.multi_label else labels[:, 0].long()
            timm_models.fit_head(head, table[:, width:], labels)
        for weight in head.parameters():
            dist.broadcast(weight.data, 0)

    def start_validation(self) -> None:
        self._model.eval()
        for buffer in self._model.buffers():
            dist.broadcast(buffer, 0)

    @torch.no_grad()
    def classify(self, batch: Tensors) -> tuple[np.ndarray, ...]:
        found = batch["index"], self._labels(batch), self._run(self._model, batch["image"])
        return tuple(values.cpu().numpy() for values in found)

    @torch.no_grad()
    def counts(self, batches: Iterable[Tensors]) -> tuple[np.ndarray, int]:
        classes, samples = len(self._job.classes), 0
        counts = torch.zeros(3, classes, dtype=torch.int64, device=self._device)
        for batch in batches:
            mask = batch["mask"]
            predicted = self._run(self._model, batch["image"]).argmax(1)[mask]
            true = self._labels(batch)[mask]
            true, predicted = true[true >= 0], predicted[true >= 0]
            for row, values in enumerate((true[true == predicted], predicted, true)):
                counts[row] += values.bincount(minlength=classes)
            samples += int(mask.sum())
        return counts.cpu().numpy(), samples

    @torch.no_grad()
    def predict(self, volumes: np.ndarray) -> np.ndarray:
        self._model.eval()
        return np.asarray(self._run(self._model, torch.from_numpy(volumes).to(self._device)).cpu())

    def summed(self, values: np.ndarray) -> np.ndarray:
        total = torch.tensor(values, device=self._device)
        dist.all_reduce(total)
        return total.cpu().numpy()

    def save(self, folder: Path) -> None:
        weights = {name: value.cpu() for name, value in self._model.state_dict().items()}
        torch.save(weights, folder / self.WEIGHTS)
        torch.save(self._optimizer.state_dict(), folder / _OPTIMIZER)

    def load(self, folder: Path) -> None:
        self.load_weights((folder / self.WEIGHTS).read_bytes())
        self._optimizer.load_state_dict(torch.load(folder / _OPTIMIZER, "cpu", weights_only=True))

    def load_weights(self, content: bytes) -> None:
        self._model.load_state_dict(torch.load(io.BytesIO(content), "cpu", weights_only=True))

    def is_finite(self) -> bool:
        """Whether the weights are finite.

        In buffers only NaN counts, as an attention mask may hold infinities.
        """
        flaws = [~weight.isfinite() for weight in self._model.parameters()]
        flaws += [buffer.isnan() for buffer in self._model.buffers()]
        return not torch.stack([flaw.any() for flaw in flaws]).any()


def _share_of_the_node() -> int:
    """Returns this trainer's share of the node's cores. A large network needs them all."""
    here = ray.get_runtime_context().get_node_id()
    (cores,) = (node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == here)
    return max(1, int(cores) // ray.train.get_context().get_local_world_size())


def _groups(job: Job, model: Any) -> Any:
    if not job.is_pretrained:
        return model.parameters()
    heads = model.get_classifier()  # a distilled network has two
    head = [*torch.nn.ModuleList(heads if isinstance(heads, tuple) else [heads]).parameters()]
    body = [weight for weight in model.parameters() if all(weight is not w for w in head)]
    return [{"params": body}, {"params": head, "factor": _HEAD_FACTOR}]


def _initial_model(job: Job) -> torch.nn.Module:
    model = models.build(job)
    if job.initial_weights is None:
        return model
    if job.is_pretrained:
        model.load_state_dict(torch.load(io.BytesIO(job.initial_weights), weights_only=True))
        return model
    try:
        stored = torch.load(io.BytesIO(job.initial_weights), map_location="cpu", weights_only=True)
        encoder = {n.removeprefix("encoder."): v for n, v in stored.items() if n[:8] == "encoder."}
    except Exception as error:
        raise ConfigError(f"--init holds no weights of torch: {error!r:.200}") from None
    own = model.state_dict()
    if encoder.keys() != own.keys():
        raise ConfigError(f"--init was not pre-trained with --model {job.model}")
    # Only the last layer has another shape, and it starts afresh.
    model.load_state_dict({n: v if v.shape == own[n].shape else own[n] for n, v in encoder.items()})
    return model


def _dice_and_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    logs = logits.flatten(1, 3).mT.log_softmax(1)
    true = labels.flatten(1)[:, None] == torch.arange(logs.shape[1], device=logs.device)[:, None]
    found = logs.exp()
    dice = (2 * (found * true).sum(2) + 1) / (found.sum(2) + true.sum(2) + 1)
    return 1 - dice[:, 1:].mean(1) - (logs * true).sum(1).mean(1)


def _contrastive(projections: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Returns NT-Xent among this rank's samples, whose first views come before their second."""
    unit = normalize(projections)
    rows = torch.arange(len(projections), device=mask.device)
    left_out = (rows == rows[:, None]) | ~mask.repeat(2)
    logits = (unit @ unit.T / TEMPERATURE).masked_fill(left_out, -1e9)
    return cross_entropy(logits, rows.roll(len(mask)), reduction="none").view(2, -1).mean(0)
