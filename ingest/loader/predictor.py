"""Runs a model over a source's batches: in threads here, or in actors on GPUs or a cluster."""

import os
import pickle
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from actors import backends, blocks
from ingest import arguments
from ingest.errors import ConfigError, IngestError, SampleError, error_for
from ingest.loader.planner import AUTOSCALED_GPU_ACTORS
from ingest.order.stream import Stream
from ingest.pipeline.block import Block, Rows
from ingest.pipeline.collate import RawBatch
from ingest.pipeline.pipeline import Pipeline
from ingest.pipeline.tickets import TicketWriter
from ingest.recipes import Recipe
from ingest.runtime import executors
from ingest.runtime.capacity import NO_CLUSTER, Capacity
from ingest.runtime.executor import CALLS_PER_ACTOR, Plan, Stage
from ingest.runtime.resources import size_tasks
from ingest.runtime.supervisor import Supervisor, TaskResult
from ingest.sources.catalog import load_now
from ingest.sources.source import Source

Model = Callable[[dict[str, Any]], Mapping[str, np.ndarray]]
_KEPT_CHUNKS = 4
_loading = threading.Lock()


class Prediction(NamedTuple):
    """A model's outputs for one batch.

    >>> predictor = ingest.Predictor(lambda device: lambda batch: {}, recipe, device="cpu")
    >>> next(predictor.predict(source, batch_size=4)).ids.tolist()
    [0, 1, 2, 3]
    """

    ids: np.ndarray
    """The ids of the batch's good samples."""
    outputs: dict[str, np.ndarray]
    """The model's arrays, each with a row for each of `ids`. It is empty if no sample was good."""
    errors: list[SampleError]


class Predictor:
    """Runs a model over every sample of a source, in order, on all cores or GPUs.

    Without a cluster or a GPU it uses threads, which share one model, and starts no Ray.

    Args:
        load_model: Each worker calls it once, with "cpu" or "cuda". It returns a function from a
            batch to a dict of NumPy arrays, each with a row for every row of the batch.
        recipe: What happens to each sample.
        framework: Whether the batch's images are "numpy" arrays, or "torch" tensors on the device.
        device: "cpu", "cuda", or "auto" for GPUs if there are any.
        workers: The default is one for each GPU or core.

    >>> def load_model(device):
    ...     return lambda batch: {"mean": batch["image"].mean(axis=(1, 2, 3))}
    >>> predictor = ingest.Predictor(load_model, recipe, device="cpu")
    >>> [len(one.outputs["mean"]) for one in predictor.predict(source, batch_size=64)]
    [64, 59]
    """

    def __init__(
        self,
        load_model: Callable[[str], Model],
        recipe: Recipe,
        *,
        framework: Literal["numpy", "torch"] = "numpy",
        device: Literal["auto", "cpu", "cuda"] = "auto",
        workers: int | None = None,
    ) -> None:
        self._load_model = load_model
        self.recipe = arguments.instance("recipe", recipe, Recipe, "ingest.recipes or Recipe")
        self._gives_torch = arguments.choice("framework", framework, ("numpy", "torch")) == "torch"
        arguments.choice("device", device, ("auto", "cpu", "cuda"))
        asked = None if workers is None else arguments.integer("workers", workers, least=1)
        self._is_local = not self.needs_ray(device)
        self.device: str = "cpu"
        """Where the model runs: "cpu" or "cuda"."""
        if self._is_local:
            import joblib  # its count heeds a container's quota

            self.workers: int = asked or joblib.cpu_count()
            return
        from ingest.runtime.ray import cluster

        cluster.connect()
        found = cluster.survey()
        if device == "cuda" or (device == "auto" and found.spare_gpus(real_only=True) >= 1):
            self.device = "cuda"
        usual = max(self._room(found), AUTOSCALED_GPU_ACTORS if found.autoscales else 1)
        self.workers = asked or usual

    @staticmethod
    def needs_ray(device: str) -> bool:
        """Whether a predictor for this device will connect to Ray, or start a private one."""
        may_have_gpus = device == "cuda" or (device == "auto" and os.path.exists("/dev/nvidiactl"))
        return may_have_gpus or executors.has_cluster()

    def predict(
        self, source: Source, *, batch_size: int, only: Iterable[int] | None = None
    ) -> Generator[Prediction, None, None]:
        """Yields a `Prediction` for each batch. Batch n has the ids from n × `batch_size` on.

        Args:
            source: The samples.
            batch_size: The rows of a batch. A bad sample leaves a filler row in it.
            only: The numbers of the batches to run. The default is all of them.

        Raises:
            SourceError: The storage fails.
            ClusterError: The cluster cannot run the work.
        """
        size = arguments.integer("batch_size", batch_size, least=1)
        catalog = source.catalog
        starts = range(0, len(source), size) if only is None else [n * size for n in only]
        if not starts:
            return
        recipe = self.recipe.bind(source.schema, len(source.classes or ()))
        if recipe.settings.clips > 1:
            raise ConfigError("a predictor takes one clip of each video; for several, use a Loader")
        write = TicketWriter(catalog, recipe.partners)
        load = lru_cache(_KEPT_CHUNKS)(load_now)
        stream = Stream(len(source), 0, shuffle=False)
        batches = (np.arange(start, min(start + size, len(source))) for start in starts)
        planner = partial(self._plan, Pipeline.of(catalog, recipe))
        with closing(
            Supervisor(
                planner, source.name, in_process=self._is_local, needs_ray=True, tolerated=np.inf
            )
        ) as supervisor:
            for result in supervisor.in_order(write(*stream.at(ids), load) for ids in batches):
                yield _prediction(source, result)

    def _room(self, capacity: Capacity) -> int:
        if self.device == "cuda":
            return capacity.slots("GPU", 1)
        return size_tasks(capacity, 1, waits=False)[1]

    def _plan(self, pipeline: Pipeline, capacity: Capacity) -> Plan:
        most, on_gpu = self.workers, self.device == "cuda"
        if on_gpu and self._gives_torch and (usable := backends.installed(on_gpu=True)):
            pipeline = replace(pipeline, backend=usable[0], device="cuda:0", optional=True)
        runner = _Runner(pipeline, self._load_model, self.device, self._gives_torch)
        if capacity is NO_CLUSTER:
            # Users' code borrows the global random generators, so it runs in the caller's thread.
            threads = 0 if pipeline.recipe.calls_user_code else most
            return Plan((), 2 * most, receive=runner.from_ticket, threads=threads)
        cpus, _, tasks = size_tasks(capacity, 1, waits=False)
        actors = max(1, min(most, self._room(capacity))), most
        tickets = 2 * CALLS_PER_ACTOR * most
        if not on_gpu:
            return Plan((Stage("Model", runner.from_ticket, cpus, actors=actors),), tickets)
        read = Stage("Read", pipeline.make if runner.is_decoded else pipeline.plan, cpus, tasks)
        return Plan((read, Stage("Model", runner, gpus=1, actors=actors)), tasks + tickets)


@dataclass
class _Runner:
    """Runs the model in a worker, and turns a block into a table of its outputs and failures."""

    pipeline: Pipeline
    load_model: Callable[[str], Model]
    device: str
    gives_torch: bool
    model: Model | None = field(default=None, init=False)

    @property
    def is_decoded(self) -> bool:
        """Whether blocks arrive decoded. A batch back end decodes on the model's own GPU."""
        return self.pipeline.backend == "cpu"

    def from_ticket(self, ticket: pa.Table) -> pa.Table:
        return self(self.pipeline.make(ticket))

    def __call__(self, table: pa.Table) -> pa.Table:
        result: object
        try:
            block = self._open(table)
            result = self._outputs(block), block.failures
        except IngestError as error:  # as a value, so that Ray does not wrap it
            result = error
        return pa.table({"result": pa.array([pickle.dumps(result)], pa.large_binary())})

    def _open(self, table: pa.Table) -> Block:
        if self.is_decoded:
            return self.pipeline.open(table)
        from ingest.frameworks.torch.transfer import decode_for_trainer

        return decode_for_trainer(self.pipeline, table)

    def _outputs(self, block: Block) -> dict[str, np.ndarray]:
        with _loading:
            model = self.model = self.model or self.load_model(self.device)
        rows = Rows(block, range(len(block.ids)))
        if not rows.good():
            return {}
        raw = self.pipeline.collate(rows, len(rows.span), "sample {}".format)
        return {name: np.asarray(v) for name, v in model(self._finished(raw)).items()}

    def _finished(self, raw: RawBatch) -> dict[str, Any]:
        if not self.gives_torch:
            return self.pipeline.finisher()(raw)
        from ingest.frameworks.torch.arrays import finished_on

        return finished_on(self.device, self.pipeline, raw)


def _prediction(source: Source, result: TaskResult) -> Prediction:
    ids, outputs = result.ticket["index"].to_numpy(), {}
    failures: dict[int, blocks.Failure] = {}
    if result.block is not None:
        if isinstance(made := pickle.loads(result.block["result"][0].as_buffer()), IngestError):
            raise made
        outputs, failures = made
    failures |= {row: failure for row, (_, failure) in result.culprits.items()}
    errors = []
    for row in sorted(failures):
        if not isinstance(error := error_for(failures[row], source.name(ids[row])), SampleError):
            raise error
        errors.append(error)
    good = [row for row in range(len(ids)) if row not in failures]
    return Prediction(ids[good], {name: values[good] for name, values in outputs.items()}, errors)
