"""One trainer of `ingest train`, in any framework."""

import logging
import math
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import ray
import ray.train

from ingest import IngestError, Loader, SampleError
from ingest.tools import derive_seed
from jobs.train import checkpoints, dice, report
from jobs.train.engine import engine_of
from jobs.train.job import Job
from jobs.train.validation import Answers, score_label_maps, score_tags

_WARM_UP_SHARE = 0.1
_POST_SECONDS = 0.3
_HEAD_SAMPLES, _HEAD_SAMPLES_PER_CLASS = 512, 8


class _Relay(logging.Handler):
    """Passes a loader's warnings to the command, which shows none of the trainers' other output."""

    def __init__(self, board: Any) -> None:
        super().__init__(logging.WARNING)
        self._board = board

    def emit(self, record: logging.LogRecord) -> None:
        self._board.say.remote(record.getMessage())


def train(config: dict[str, Any]) -> None:
    board = config["board"]
    # Ray Train restarts after any error, but one in the data or the flags would only repeat.
    if ray.get(board.read.remote()).error:
        return
    logging.getLogger("ingest").addHandler(_Relay(board))
    try:
        with ExitStack() as loaders:
            Trainer(config["job"], board, loaders).run()
    except IngestError as error:
        ray.get(board.post.remote(error=error))
        raise


def best_of(history: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Returns the best epoch: by validation score, then by validation loss, then the last.

    An epoch whose training loss or validation outputs were not finite never counts.
    """

    def merit(epoch: dict[str, Any]) -> tuple[float, float, int]:
        name = report.score_name(epoch)
        return epoch[name] if name else -math.inf, -(epoch.get("val_loss") or 0), epoch["epoch"]

    def is_sound(epoch: dict[str, Any]) -> bool:
        return epoch["loss"] is not None and epoch.get("val_loss", 0) is not None

    return max(filter(is_sound, history), key=merit, default=None)


class Trainer:
    def __init__(self, job: Job, board: Any, loaders: ExitStack) -> None:
        self._job, self._board = job, board
        context = ray.train.get_context()
        self._rank = context.get_world_rank()
        self._ranks = context.get_world_size()
        self._place = place = {"rank": self._rank, "world_size": self._ranks}
        self._loader = loaders.enter_context(job.loader(job.train, train=True, **place))
        self._validation = None
        if job.validation is not None:
            validation = job.loader(job.validation, train=False, **place)
            self._validation = loaders.enter_context(validation)
        self._engine = engine_of(job.framework)(job)
        self._tally: Any = None
        """This rank's summed loss and real samples in the current epoch, on its device."""
        self._restored_tally = np.zeros(2)
        self._seconds = 0.0
        self._result: dict[str, Any] | None = None
        self._answers: Answers | None = None
        self._findings: dict[str, Any] | None = None
        """What the page shows of the best epoch. Rank 0 alone has it."""
        self._reported_errors: set[SampleError] = set()
        self._posted = 0.0
        self._has_unchecked_scores = False
        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as folder:
                self._restore(Path(folder))
        elif kept := ray.get(board.kept.remote()):
            with tempfile.TemporaryDirectory() as folder:
                for name, content in kept.items():
                    Path(folder, name).write_bytes(content)
                self._restore(Path(folder))
        elif job.is_pretrained:
            self._fit_head()

    def _fit_head(self) -> None:
        job, engine = self._job, cast(Any, self._engine)
        share = max(_HEAD_SAMPLES, _HEAD_SAMPLES_PER_CLASS * len(job.classes)) / len(job.train)
        some = job.train.split([share, 1 - share], seed=job.seed)[0] if share < 1 else job.train
        if self._rank == 0:
            self._board.say.remote(f"fitting a new last layer on {len(some):,} images")
        with job.loader(some, train=False, **self._place) as loader:
            engine.fit_head(loader)

    def run(self) -> None:
        if self._has_unchecked_scores and self._result:
            self._check_scores(self._result)
        while self._loader.epoch < self._job.epochs:
            self._train_epoch()
            self._end_epoch()
            self._publish()
            self._checkpoint(self._loader.state_dict())
        result = {**(self._result or {}), "trainers": self._ranks, "workers": self._ranks}
        if not result.get("best"):
            raise IngestError("no epoch gave finite outputs; lower --learning-rate")
        result |= {"stats": dict(self._loader.stats()), "test": self._test()}
        if self._rank == 0:
            if result["test"]:
                self._write({report.PAGE: report.page(self._job, result, self._findings)})
            ray.get(self._board.post.remote(result=result))

    def _check_scores(self, result: dict[str, Any]) -> None:
        """Validates a run that recorded no inputs.

        Its scores stand only if its validation set does.
        """
        self._board.say.remote("an earlier version began this run, so its inputs cannot be checked")
        scores = self._validate(self._validation)
        is_same = scores["val_samples"] == result["val_samples"]
        for name in ("val_loss", "mean_iou", "dice") if self._loader.step == 0 else ():
            if result.get(name):
                is_same &= math.isclose(scores.get(name) or 0, result[name], rel_tol=0.01)
        if is_same and result.get("best", {}).get("loss") is not None:
            return
        self._require_finite(0)
        self._board.say.remote("the earlier epochs' scores are replaced by a new validation")
        history = [{"epoch": n, "loss": loss} for n, loss in enumerate(result["losses"], 1)]
        history[-1] |= scores
        kept = {name: result[name] for name in ("epochs", "train_samples", "images_per_second")}
        self._result, self._findings = kept | self._summary(history, scores), None
        self._publish()
        self._checkpoint(self._loader.state_dict())

    def _test(self) -> dict[str, Any] | None:
        """Scores the best weights on the test split. A bad image there does not cost the run."""
        if (job := self._job).test is None:
            return None
        name = checkpoints.best_weights(job.framework)
        self._engine.load_weights(
            job.output.read(name) if job.output else ray.get(self._board.published.remote())[name]
        )
        lenient = replace(job, max_errors=len(job.test))
        with lenient.loader(job.test, train=False, **self._place) as loader:
            scores = self._validate(loader)
            self._report_errors(loader)
        return {name.removeprefix("val_"): value for name, value in scores.items()}

    def _train_epoch(self) -> None:
        steps, every = len(self._loader), self._job.checkpoint_every
        # Counted here, since tf.data reads ahead of the loader's own position.
        state = self._loader.state_dict()
        epoch, clock = state["epoch"], time.perf_counter()
        for batch in self._engine.batches(self._loader):
            # Like the loader, a step depends on its position alone: dropout and learning rate too.
            done = (epoch + (state["step"] + 0.5) / steps) / self._job.epochs
            share = min(1, done / _WARM_UP_SHARE) * (1 + math.cos(math.pi * done)) / 2
            seed = derive_seed(self._job.seed, epoch, state["step"], self._rank)
            tally = self._engine.step(batch, self._job.peak_learning_rate * share, seed)
            self._tally = tally if self._tally is None else self._tally + tally
            step = state["step"] = state["step"] + 1
            state["position"] += self._job.global_batch
            now = time.perf_counter()
            self._seconds, clock = self._seconds + now - clock, now
            if self._rank == 0 and now - self._posted > _POST_SECONDS:
                self._posted, loss = now, float(tally[0]) / max(1, float(tally[1]))
                self._board.post.remote(epoch=epoch, step=step, steps=steps, loss=loss)
            if every and (epoch * steps + step) % every == 0 and step < steps:
                self._checkpoint(state)

    def _total_tally(self) -> list[float]:
        own = [0.0, 0.0] if self._tally is None else self._tally.tolist()
        return list(map(float, self._engine.summed(np.array(own)) + self._restored_tally))

    def _require_finite(self, loss: float) -> None:
        """Stops the run if the loss or any rank's weights are not finite, as none recovers."""
        diverged = np.array([not (self._engine.is_finite() and math.isfinite(loss))], float)
        if self._engine.summed(diverged).any():
            best = (self._result or {}).get("best")
            raise IngestError(
                "training diverged: the loss or the weights are no longer finite. "
                + (f"The best weights, of epoch {best['epoch']}, are kept. " if best else "")
                + "Start again with a lower --learning-rate"
            )

    @staticmethod
    def _summary(history: list[dict[str, Any]], scores: dict[str, Any]) -> dict[str, Any]:
        losses = [epoch["loss"] for epoch in history]
        best = best_of(history) or {}
        return scores | {"loss": losses[-1], "losses": losses, "history": history, "best": best}

    def _report_errors(self, loader: Loader) -> None:
        for error in set(loader.errors) - self._reported_errors:
            self._reported_errors.add(error)
            self._board.say.remote(f"skipped {error}")

    def _end_epoch(self) -> None:
        loss, samples = self._total_tally()
        self._require_finite(loss)
        scores = self._validate(self._validation)
        epoch = {"epoch": self._loader.epoch, "loss": loss / samples if samples else None, **scores}
        self._result = {
            "epochs": self._loader.epoch,
            "train_samples": int(samples),
            "images_per_second": samples / max(self._seconds, 1e-9),
            **self._summary([*(self._result or {}).get("history", ()), epoch], scores),
        }
        for loader in filter(None, (self._loader, self._validation)):
            self._report_errors(loader)
        if self._rank == 0:
            shown = {title: scores.get(name) for name, title in reversed(report.SCORES.items())}
            self._board.say.remote(
                f"epoch {self._loader.epoch}: loss {loss / max(samples, 1):.3f}, "
                + "".join(f"{name} {v:.1%}, " for name, v in shown.items() if v is not None)
                + f"{self._result['images_per_second']:,.0f} images/s"
            )
        self._tally, self._restored_tally, self._seconds = None, np.zeros(2), 0.0

    def _publish(self) -> None:
        """Writes the best weights and the report, before the checkpoint that names them."""
        job, result = self._job, self._result
        if self._rank or not result:
            return
        if result["best"].get("epoch") == result["epochs"]:
            with tempfile.TemporaryDirectory() as folder:
                self._engine.save(Path(folder))
                weights = Path(folder, self._engine.WEIGHTS).read_bytes()
            self._write(checkpoints.best_files(job, weights, result["best"]))
            if self._answers and job.validation:
                self._findings = report.findings(job.validation, self._answers)
        self._write({report.PAGE: report.page(job, result, self._findings)})

    def _write(self, files: dict[str, bytes]) -> None:
        if (output := self._job.output) is None:
            ray.get(self._board.publish.remote(files))
            return
        for name, content in files.items():
            output.publish(name, content)

    def _validate(self, loader: Loader | None) -> dict[str, Any]:
        """Returns the scores, which do not depend on how the ranks divide the samples."""
        if loader is None:
            return {"accuracy": None, "val_samples": 0}
        if self._job.task == "volume":
            return {"accuracy": None, **dice.validate(self._job, self._engine, loader)}
        self._engine.start_validation()
        if self._job.multi_label:
            return score_tags(self._engine, loader, self._job.classes)
        if self._job.task == "classify":
            self._answers = Answers.of(self._engine, loader)
            return self._answers.summary()
        return score_label_maps(self._engine, loader)

    def _checkpoint(self, state: dict[str, Any]) -> None:
        job, tally = self._job, self._total_tally()
        self._require_finite(tally[0])
        progress = {
            "loader": state,
            "tally": tally,
            "seconds": self._seconds,
            "result": self._result,
            "findings": self._findings,
        }
        metrics = {"epoch": state["epoch"], "step": state["step"]}
        if self._rank:
            if job.output:
                ray.train.report(metrics)
            return
        with tempfile.TemporaryDirectory() as folder:
            checkpoints.save(Path(folder), job, self._engine, progress)
            if job.output:
                ray.train.report(metrics, ray.train.Checkpoint.from_directory(folder))
            else:
                files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
                ray.get(self._board.keep.remote(files))

    def _restore(self, folder: Path) -> None:
        progress = checkpoints.load(folder, self._job, self._engine)
        self._loader.load_state_dict(progress["loader"])
        self._seconds, self._result = progress["seconds"], progress["result"]
        self._findings = progress.get("findings")
        self._has_unchecked_scores = not progress["inputs"]
        self._restored_tally = np.array(progress["tally"])
        if self._rank == 0:
            self._board.say.remote(
                f"continuing after {self._loader.epoch} epochs and {self._loader.step} steps"
                + (
                    f", with {self._ranks} of {self._job.trainers[1]} trainers"
                    if self._job.is_elastic
                    else ""
                )
            )
