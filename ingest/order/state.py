"""The saved form of a loader's position."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from ingest import arguments
from ingest.errors import ConfigError

VERSION = 1


class Place(NamedTuple):
    """The point just before a step. `position` counts samples from the start of the stream."""

    epoch: int
    step: int
    position: int


@dataclass(frozen=True)
class StateIdentity:
    """What must be equal for a position to mean the same samples."""

    samples: int
    source: str
    seed: int
    shuffle: bool


def save(identity: StateIdentity, place: Place, steps_per_epoch: int | None) -> dict[str, Any]:
    return {
        "version": VERSION,
        **asdict(identity),
        **place._asdict(),
        "steps_per_epoch": steps_per_epoch,
    }


def load(
    state: Any, identity: StateIdentity, steps_per_epoch: int | None
) -> tuple[Place, int | None]:
    """Returns the saved place, and the `steps_per_epoch` that it was counted in."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ConfigError(f"this is no result of Loader.state_dict(): {state!r:.80}")
    if state["version"] != VERSION:
        raise ConfigError(
            f"the loader state has version {state['version']!r}, and this release reads "
            f"version {VERSION}; upgrade ray-ingest"
        )
    if missing := save(identity, Place(0, 0, 0), None).keys() - state.keys():
        raise ConfigError(f"the loader state lacks {', '.join(sorted(missing))}")
    if differences := _differences(state, identity, steps_per_epoch):
        raise ConfigError(
            f"the loader state does not fit this loader: {'; '.join(differences)}. "
            "Build the loader as it was, or start from set_epoch instead"
        )
    place = Place(
        *(arguments.integer(f"the state's {n}", state[n], least=0) for n in Place._fields)
    )
    if steps_per_epoch is not None:
        steps = arguments.integer("the state's steps_per_epoch", state["steps_per_epoch"], least=1)
        if place.step < steps:
            return place, steps
    elif place.position // identity.samples == place.epoch:
        return place, None
    raise ConfigError(f"the loader state is damaged: {place} lies outside its epoch")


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
    for name, ours in (("seed", identity.seed), ("shuffle", identity.shuffle)):
        if state[name] != ours:
            found.append(f"its {name} was {state[name]}, this one's is {ours}")
    if (state["steps_per_epoch"] is None) != (steps_per_epoch is None):
        found.append(
            f"its steps_per_epoch was {state['steps_per_epoch']}, this one's is {steps_per_epoch}"
        )
    return found
