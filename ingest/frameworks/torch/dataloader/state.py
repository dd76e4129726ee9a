"""The saved form of a `DataLoader`'s position."""

import logging
import os
from collections.abc import Mapping, Sized
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash
from torch.utils import data

from ingest import arguments
from ingest.errors import ConfigError
from ingest.frameworks.torch.dataloader import random_states, version_1
from ingest.frameworks.torch.dataloader.epoch import WorkerStates
from ingest.frameworks.torch.dataloader.progress import Progress, Start
from ingest.frameworks.torch.dataloader.random_states import GLOBALS, TORCH
from ingest.frameworks.torch.dataloader.sampling import Sampling

VERSION = 2
_log = logging.getLogger("ingest")


def size_of(dataset: Any) -> int | None:
    """Returns the dataset's length, or None if it has none or is a stream, which may guess."""
    if isinstance(dataset, Sized) and not isinstance(dataset, data.IterableDataset):
        with suppress(NotImplementedError, TypeError):
            return len(dataset)
    return None


def describe(dataset: Any) -> str:
    """Returns what must be equal for an index to mean the same sample, wherever it lies."""
    digest = xxhash.xxh3_64()
    while type(dataset) is data.Subset:
        digest.update(np.asarray(dataset.indices, np.int64).tobytes())
        dataset = dataset.dataset
    if hasattr(dataset, "class_to_idx") and isinstance(getattr(dataset, "samples", None), list):
        files = (sample[0] for sample in dataset.samples if isinstance(sample, tuple))
        names = ["/".join(str(file).rsplit(os.sep, 2)[-2:]) for file in files]
        digest.update(os.fsencode("\0".join(names)))
    size = "" if size_of(dataset) is None else f" of {len(dataset)} samples"
    return f"{type(dataset).__name__}{size} ({digest.hexdigest()})"


def save(progress: Progress, sampling: Sampling, generator: Any, dataset: str) -> dict[str, Any]:
    """Returns the loader's state. `dataset` is what `describe` gives."""
    start = progress.standing()
    generators = progress.generators(sampling, generator)
    now = [progress.states.get(at) or random_states.get(g) for at, g in enumerate(generators)]
    workers = start.workers or WorkerStates(0)
    return {
        "version": VERSION,
        "dataset": dataset,
        "order": _order(sampling),
        "seed": progress.seed,
        "rank": sampling.rank.number,
        "epoch": start.epoch,
        "step": start.step,
        "position": start.position,
        "step_size": sampling.step_size,
        "base_seed": start.base_seed,
        "passes": progress.passes_before(start),
        "begun": start.begun,
        "version_1": start.version_1,
        "attributes": progress.sampler_baseline.changes(sampling.sampler),
        "origins": progress.sampler_baseline.origins(generators),
        "generators": [*map(random_states.encode, now)],
        "workers": workers.count,
        "worker_turn": workers.turn,
        "worker_states": [[worker, state] for worker, state in workers.states.items()],
    }


def load(state: Any, progress: Progress, sampling: Sampling, generator: Any, dataset: str) -> None:
    """Restores the sampler and its generators, and sets where the next iteration begins."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ConfigError(f"this is no result of DataLoader.state_dict(): {state!r:.80}")
    if state["version"] == 1:
        epoch, position, order = version_1.load(state, sampling)
        step = version_1.sampling_of(sampling, epoch, **order).steps_before(position)
        sampling.set_epoch(epoch)
        start = Start(epoch, step, position, version_1=order if position else None, is_loaded=True)
        progress.move_to(start, sampling)
        return
    if state["version"] != VERSION:
        raise ConfigError(
            f"the loader state has version {state['version']!r}, and this release reads "
            f"versions up to {VERSION}; upgrade ray-ingest"
        )
    try:
        _load(dict(state), progress, sampling, generator, dataset)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ConfigError(f"the loader state is damaged: {error!r}") from error


def _load(
    state: dict[str, Any], progress: Progress, sampling: Sampling, generator: Any, dataset: str
) -> None:
    is_own = state["rank"] == sampling.rank.number
    _check(state, progress, sampling, dataset if is_own or sampling.is_dealt else state["dataset"])
    generators = progress.generators(sampling, generator)
    origins = zip(state["origins"], progress.sampler_baseline.origins(generators), strict=False)
    # Another rank's generator is taken over only if it was seeded as this one's.
    places = {
        place
        for place, (theirs, ours) in enumerate(origins)
        if theirs == ours or (is_own and theirs.split()[0] == ours.split()[0])
    }
    if not is_own:
        state |= _for_this_rank(state, progress, sampling, places)
    saved = {place: random_states.decode(state["generators"][place]) for place in places}
    begun = state["begun"]
    rewinds = bool(progress.latest or state["begun"])
    if begun:
        begun = begun | {"log": [entry for entry in begun["log"] if entry[1] in places]}
    states = {worker: one | {"rewinds": rewinds} for worker, one in state["worker_states"]}
    workers = WorkerStates(state["workers"], states, state["worker_turn"]) if states else None
    epoch, step, position = (
        arguments.integer(f"the state's {name}", state[name], least=0)
        for name in ("epoch", "step", "position")
    )
    if state["step_size"] != sampling.step_size and position and not sampling.is_stream:
        step = sampling.steps_before(position)
    progress.repeat(state["passes"], sampling)
    baseline = progress.sampler_baseline
    attributes = state["attributes"]
    if begun:
        begun["attributes"] = baseline.before(sampling.sampler, attributes) | begun["attributes"]
    baseline.restore(sampling.sampler, attributes, rewinds=rewinds or bool(state["passes"]))
    for place in places - {*range(len(GLOBALS))}:
        random_states.put(generators[place], saved.pop(place))
    progress.detach(saved)
    later = attributes if begun else None
    fields = state["base_seed"], workers, begun, state["version_1"], later
    progress.move_to(Start(epoch, step, position, *fields, is_loaded=True), sampling)


def _check(state: dict[str, Any], progress: Progress, sampling: Sampling, dataset: str) -> None:
    ours: dict[str, Any] = {"dataset": dataset, "seed": progress.seed}
    if begun := state["begun"]:
        ours["order"] = _order(sampling)
        if begun["ahead"] or sampling.is_stream:
            ours["step_size"] = sampling.step_size
    differences = [
        f"its {name.replace('step_size', 'batch size')} was {state[name]}, this one's is {value}"
        for name, value in ours.items()
        if state[name] != value
    ]
    if differences:
        raise ConfigError(
            f"the loader state does not fit this loader: {'; '.join(differences)}. "
            "Build the loader as it was, or start from set_epoch instead"
        )


def _for_this_rank(
    state: dict[str, Any], progress: Progress, sampling: Sampling, places: set[int]
) -> dict[str, Any]:
    """Returns the entries to change in another rank's state. Lightning gives rank 0's to all."""
    baseline, begun = progress.sampler_baseline, state["begun"]
    keeps_seed = sampling.is_dealt or TORCH in places
    if begun:
        is_repeatable = all(place in places for _, place, _ in begun["log"])
        if not sampling.is_dealt and not (is_repeatable and (keeps_seed or not sampling.is_stream)):
            _log.warning(
                "this rank draws its order with other seeds than rank %d, whose loader state it "
                "was given. It resumes at that step of a new order; to resume its own, save and "
                "load a state on each rank",
                state["rank"],
            )
        begun = begun | {
            "attributes": baseline.shared(sampling.sampler, begun["attributes"]),
            "key": begun["key"] if keeps_seed else None,
            "last": begun["last"] if sampling.is_dealt else None,
        }
    return {
        "attributes": baseline.shared(sampling.sampler, state["attributes"]),
        "base_seed": state["base_seed"] if keeps_seed else None,
        "begun": begun,
        "worker_states": [],
    }


def _order(sampling: Sampling) -> str:
    """Returns what must be equal for a position in an epoch to mean the same samples."""
    order = type(sampling.sampler).__name__
    if sampling.is_distributed:
        return f"{order} with the seed {sampling.sampler.seed}"
    if own := sampling.samplers_rank:
        return f"{order} for {own.world_size} ranks"
    is_seeded = sampling.seed is not None and type(sampling.sampler) is not data.SequentialSampler
    return f"{order} under seed= or shard=" if is_seeded else order
