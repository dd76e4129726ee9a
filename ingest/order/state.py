"""The saved form of a loader's position."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from ingest import arguments
from ingest.errors import ConfigError

VERSION = 1
VERSION_WITH_BUCKETS = 3  # 2 marks a state of `DataLoader`
_REMEDY = "Build the loader as it was, or start from set_epoch instead"
_COUNTERS = "epoch", "step", "position"


class Place(NamedTuple):
    """The point just before a step. `position` counts samples from the start of the stream."""

    epoch: int
    step: int
    position: int
    taken: tuple[int, ...] = ()
    """How many samples each bucket has given in this pass. It is empty if none has given any."""


@dataclass(frozen=True)
class StateIdentity:
    """What must be equal for a position to mean the same samples."""

    samples: int
    source: str
    seed: int
    shuffle: bool
    buckets: str | None = None
    """A digest of each sample's bucket."""


def save(identity: StateIdentity, place: Place, steps_per_epoch: int | None) -> dict[str, Any]:
    saved = {
        "version": VERSION,
        **asdict(identity),
        **place._asdict(),
        "steps_per_epoch": steps_per_epoch,
    }
    if identity.buckets:
        return saved | {"version": VERSION_WITH_BUCKETS, "taken": [*place.taken]}
    return {name: value for name, value in saved.items() if name not in ("buckets", "taken")}


def load(
    state: Any, identity: StateIdentity, steps_per_epoch: int | None
) -> tuple[Place, int | None]:
    """Returns the saved place, and the `steps_per_epoch` that it was counted in."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ConfigError(f"this is no result of Loader.state_dict(): {state!r:.80}")
    if state["version"] not in (VERSION, VERSION_WITH_BUCKETS):
        raise ConfigError(
            f"the loader state has version {state['version']!r}, and this release reads "
            f"versions {VERSION} and {VERSION_WITH_BUCKETS}; upgrade ray-ingest"
        )
    if (state["version"] == VERSION_WITH_BUCKETS) != bool(identity.buckets):
        had, has = ("no ", "them") if identity.buckets else ("", "none")
        raise ConfigError(f"the state's loader had {had}buckets, and this one has {has}. {_REMEDY}")
    if missing := save(identity, Place(0, 0, 0), None).keys() - state.keys():
        raise ConfigError(f"the loader state lacks {', '.join(sorted(missing))}")
    if differences := _differences(state, identity, steps_per_epoch):
        raise ConfigError(
            f"the loader state does not fit this loader: {'; '.join(differences)}. {_REMEDY}"
        )
    epoch, step, position = (
        arguments.integer(f"the state's {name}", state[name], least=0) for name in _COUNTERS
    )
    place = Place(epoch, step, position, _taken(state, identity) if identity.buckets else ())
    if steps_per_epoch is not None:
        steps = arguments.integer("the state's steps_per_epoch", state["steps_per_epoch"], least=1)
        if place.step < steps:
            return place, steps
    elif place.position // identity.samples == place.epoch:
        return place, None
    raise ConfigError(f"the loader state is damaged: {place} lies outside its epoch")


def _taken(state: Mapping[str, Any], identity: StateIdentity) -> tuple[int, ...]:
    listed = state["taken"] if isinstance(state["taken"], list | tuple) else [None]
    taken = (*(arguments.integer("each of the state's taken", n, least=0) for n in listed),)
    if sum(taken) != state["position"] % identity.samples:
        raise ConfigError("the loader state is damaged: `taken` does not add up to its position")
    return taken


def _differences(
    state: Mapping[str, Any], identity: StateIdentity, steps_per_epoch: int | None
) -> list[str]:
    found = []
    if state["samples"] != identity.samples:
        found.append(f"its source had {state['samples']} samples, this has {identity.samples}")
    elif state["source"] != identity.source:
        found.append(
            "its source had as many samples, but other names or labels, or another shuffle"
        )
    elif identity.buckets and state["buckets"] != identity.buckets:
        found.append("its samples lay in other buckets")
    for name, ours in (("seed", identity.seed), ("shuffle", identity.shuffle)):
        if state[name] != ours:
            found.append(f"its {name} was {state[name]}, this one's is {ours}")
    if (state["steps_per_epoch"] is None) != (steps_per_epoch is None):
        found.append(
            f"its steps_per_epoch was {state['steps_per_epoch']}, this one's is {steps_per_epoch}"
        )
    return found
