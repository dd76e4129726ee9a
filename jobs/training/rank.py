"""One trainer of `ingest train`."""

import math
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from ingest import IngestError, SampleError
from ingest.order import hashing
from jobs.training import checkpoints, models
from jobs.training.job import Job

_PEAK_LEARNING_RATE = 2e-3
_WARM_UP_SHARE = 0.1
_POST_SECONDS = 0.3


def train(config: dict[str, Any]) -> None:
    board = config["board"]
    # Ray Train restarts after any error, but one in the data or the flags would only repeat.
    if ray.get(board.read.remote()).error:
        return
    try:
        with ExitStack() as loaders:
            Trainer(config["job"], board, loaders).run()
    except IngestError as error:
        ray.get(board.post.remote(error=error))
        raise


class Trainer:
    def __init__(self, job: Job, board: Any, loaders: ExitStack) -> None:
        self._job, self._board = job, board
        self._rank = dist.get_rank()
        self._device = ray.train.torch.get_device()
        place = {"rank": self._rank, "world_size": dist.get_world_size()}
        self._loader = loaders.enter_context(job.loader(job.train, train=True, **place))
        self._validation = None
        if job.validation is not None:
            validation = job.loader(job.validation, train=False, **place)
            self._validation = loaders.enter_context(validation)
        torch.manual_seed(hashing.key(job.seed))
        self._model = models.build(job.model, len(job.classes), job.size).to(self._device)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), weight_decay=0.05)
        self._tally = torch.zeros(2, dtype=torch.float64, device=self._device)
        """This rank's summed loss and real samples in the current epoch."""
        self._seconds = 0.0
        self._result: dict[str, Any] | None = None
        self._reported_errors: set[SampleError] = set()
        self._posted = 0.0
        if checkpoint := ray.train.get_checkpoint():
            self._restore(checkpoint)
        # This setting also keeps DDP from regrouping its buckets after the first step, which
        # would make a resumed run sum gradients in another order than an undisturbed one.
        self._parallel = DistributedDataParallel(self._model, find_unused_parameters=True)

    def run(self) -> None:
        while self._loader.epoch < self._job.epochs:
            self._train_epoch()
            self._end_epoch()
            self._checkpoint()
        if self._rank == 0:
            ray.get(self._board.post.remote(result=self._result))

    def _train_epoch(self) -> None:
        loader, every = self._loader, self._job.checkpoint_every
        epoch, step = loader.epoch, loader.step
        self._model.train()
        clock = time.perf_counter()
        for batch in loader.torch(self._device):
            loss = self._step(batch, epoch, step)
            step += 1
            now = time.perf_counter()
            self._seconds, clock = self._seconds + now - clock, now
            if self._rank == 0 and now - self._posted > _POST_SECONDS:
                self._posted = now
                self._board.post.remote(epoch=epoch, step=step, steps=len(loader), loss=loss.item())
            if every and (epoch * len(loader) + step) % every == 0 and step < len(loader):
                self._checkpoint()

    def _step(self, batch: dict[str, torch.Tensor], epoch: int, step: int) -> torch.Tensor:
        # Like the loader, a step depends on its position alone: dropout and learning rate too.
        torch.manual_seed(hashing.key(self._job.seed, epoch, step, self._rank))
        done = (epoch + (step + 0.5) / len(self._loader)) / self._job.epochs
        share = min(1, done / _WARM_UP_SHARE) * (1 + math.cos(math.pi * done)) / 2
        for group in self._optimizer.param_groups:
            group["lr"] = _PEAK_LEARNING_RATE * share
        logits = self._parallel(batch["image"])
        losses = cross_entropy(logits, batch["label"], reduction="none") * batch["mask"]
        self._optimizer.zero_grad()
        losses.mean().backward()
        self._optimizer.step()
        self._tally += torch.stack([losses.detach().sum(), batch["mask"].sum()])
        return losses.detach().mean()

    def _end_epoch(self) -> None:
        loss, samples = _summed(self._tally)
        correct, seen = self._validate()
        self._result = {
            "epochs": self._loader.epoch,
            "accuracy": correct / seen if seen else None,
            "train_samples": int(samples),
            "val_samples": int(seen),
            "images_per_second": samples / max(self._seconds, 1e-9),
            "loss": loss / samples if samples and math.isfinite(loss) else None,
        }
        for loader in filter(None, (self._loader, self._validation)):
            for error in set(loader.errors) - self._reported_errors:
                self._reported_errors.add(error)
                self._board.say.remote(f"skipped {error}")
        if self._rank == 0:
            self._board.say.remote(
                f"epoch {self._loader.epoch}: loss {loss / max(samples, 1):.3f}, "
                + (f"accuracy {correct / seen:.1%}, " if seen else "")
                + f"{self._result['images_per_second']:,.0f} images/s"
            )
        self._tally.zero_()
        self._seconds = 0.0

    @torch.no_grad()
    def _validate(self) -> list[float]:
        """Correct and real samples, over all ranks."""
        counts = torch.zeros(2, dtype=torch.int64, device=self._device)
        self._model.eval()
        for buffer in self._model.buffers():  # judge the model that is saved: rank 0's
            dist.broadcast(buffer, 0)
        for batch in self._validation.torch(self._device) if self._validation is not None else ():
            hits = self._model(batch["image"]).argmax(1) == batch["label"]
            counts += torch.stack([(hits & batch["mask"]).sum(), batch["mask"].sum()])
        return _summed(counts)

    def _checkpoint(self) -> None:
        if not self._job.output:
            return
        progress = {
            "loader": self._loader.state_dict(),
            "tally": _summed(self._tally),
            "seconds": self._seconds,
            "result": self._result,
        }
        metrics = {"epoch": self._loader.epoch, "step": self._loader.step}
        if self._rank:
            ray.train.report(metrics)
            return
        with tempfile.TemporaryDirectory() as folder:
            checkpoints.save(Path(folder), self._job, self._model, self._optimizer, progress)
            ray.train.report(metrics, ray.train.Checkpoint.from_directory(folder))

    def _restore(self, checkpoint: Any) -> None:
        with checkpoint.as_directory() as folder:
            progress = checkpoints.load(Path(folder), self._job, self._model, self._optimizer)
        self._loader.load_state_dict(progress["loader"])
        self._seconds, self._result = progress["seconds"], progress["result"]
        if self._rank == 0:
            self._tally += torch.tensor(progress["tally"], dtype=torch.float64, device=self._device)
            self._board.say.remote(
                f"continuing after {self._loader.epoch} epochs and {self._loader.step} steps"
            )


def _summed(values: torch.Tensor) -> list[float]:
    total = values.clone()
    dist.all_reduce(total)
    return total.tolist()
