"""Where a loader stands: which epoch comes next, how it is seeded, and its saved state."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import torch

from ingest.errors import ConfigError
from ingest.frameworks.torch.dataloader import random_states, version_1
from ingest.frameworks.torch.dataloader.attributes import Baseline, Changes
from ingest.frameworks.torch.dataloader.epoch import Epoch, WorkerStates
from ingest.frameworks.torch.dataloader.random_states import GLOBALS, TORCH, States
from ingest.frameworks.torch.dataloader.recording import Recording
from ingest.frameworks.torch.dataloader.sampling import Sampling
from ingest.order import hashing


@dataclass(frozen=True)
class Start:
    """Where the next iteration begins."""

    epoch: int
    step: int = 0
    position: int = 0
    base_seed: int | None = None
    """The workers' seed, if it was drawn before."""
    workers: WorkerStates | None = None
    begun: dict[str, Any] | None = None
    """What `Epoch.state` gave, if the epoch had begun."""
    version_1: dict[str, Any] | None = None
    """What fixes the order, if the epoch began under a version 1 state."""
    attributes: Changes | None = None
    """The sampler's attributes when the state was saved, which it regains at that position."""
    is_loaded: bool = False


class Run(NamedTuple):
    """An iteration that has begun."""

    epoch: Epoch
    start: Start
    iterator: Callable[[], Any]
    """A weak reference to the iterator."""
    interrupts: "Run | None"
    repeats_look: bool

    @property
    def is_open(self) -> bool:
        iterator = self.iterator()
        return bool(
            iterator is not None and iterator.epoch is self.epoch and not self.epoch.is_finished
        )

    @property
    def is_look(self) -> bool:
        """Whether it is a *look*, as `next(iter(loader))` is: it gave one batch at most."""
        return self.epoch.handed <= 1 and not self.epoch.is_finished


class Progress:
    def __init__(self, sampling: Sampling, generator: Any, seed: int | None) -> None:
        self.seed = seed
        self.next: Start | None = None
        """The start that `set_epoch` or a state has set, until an iteration begins."""
        self.latest: Run | None = None
        self.states: States = {}
        """The saved states of those global generators that the script has not restored itself."""
        self._scripts_states: States = {}
        self._scripts_seed = 0
        self._told = sampling.told_epoch
        self.passes: list[int] | None = [] if sampling.keeps_iterator else None
        """If the sampler keeps an iterator, how many entries each earlier iteration took."""
        self.sampler_baseline = Baseline(sampling.dataset)
        self.sampler_baseline.note(sampling.sampler)
        self.sampler_baseline.origins(self.generators(sampling, generator))
        self.stream_baseline = Baseline(is_for_stream=True)
        self.stream_baseline.note(sampling.dataset if sampling.is_stream else None)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the iterations out, so that a copy starts where the next one would."""
        return vars(self) | {"latest": None, "next": self.upcoming()}

    @staticmethod
    def generators(sampling: Sampling, generator: Any) -> list[Any]:
        return random_states.generators_of((generator, sampling.sampler), sampling.dataset)

    def current(self) -> Run | None:
        """Returns the iteration whose position counts. A look within a loop does not count."""
        run = self.latest
        if run and run.interrupts and run.interrupts.is_open and run.is_look and not run.is_open:
            return run.interrupts
        return run

    def standing(self) -> Start:
        """Returns where a loader would begin that loaded the current state."""
        if self.next or not (run := self.current()):
            return self.next or Start(0)
        epoch, iterator = run.epoch, run.iterator()
        if epoch.step == epoch.length and not epoch.is_finished:
            # A length may be too short, and a sampler may change itself after its last entry.
            epoch.is_finished = not (run.is_open and iterator.has_more())
        if epoch.is_finished:
            return Start(epoch.number + 1, 0, 0, epoch.base_seed, epoch.workers.for_next_epoch())
        fields = epoch.step, epoch.position, epoch.base_seed, epoch.workers, epoch.state()
        return Start(epoch.number, *fields, run.start.version_1)

    def upcoming(self) -> Start:
        """Returns where the next iteration begins.

        A first look moves nothing, so that one rank may take it alone. Further looks move on.
        """
        if self.next or not (run := self.current()):
            return self.next or Start(0)
        if run.is_look and not run.repeats_look and run.epoch.step != run.epoch.length:
            return run.start
        return Start(run.epoch.number + 1)

    def move_to(self, start: Start, sampling: Sampling) -> None:
        self.next, self._told = start, sampling.told_epoch

    def passes_before(self, start: Start) -> list[int]:
        """Returns the iterations that must be repeated for a sampler that keeps an iterator."""
        if self.passes is None or not self.latest or (start.begun and not self.next):
            return [*(self.passes or ())]
        return [*self.passes, self.latest.epoch.recording.position]

    def repeat(self, passes: list[int], sampling: Sampling) -> None:
        """Brings the iterator that a sampler keeps to where these iterations left it."""
        if self.passes is None:
            return
        if self.latest or self.passes:
            raise ConfigError(
                f"{type(sampling.sampler).__name__} keeps an iterator that has moved on and "
                "cannot go back. Load the state into a loader with a new sampler"
            )
        with random_states.restoring([]):
            for epoch, count in enumerate(passes):
                deque(islice(sampling.entries(epoch), count), maxlen=0)
        self.passes = [*passes]

    def detach(self, saved: States) -> None:
        """Goes on from these states of the global generators, unless the script restored them."""
        self._scripts_states = {place: random_states.get(GLOBALS[place]) for place in saved}
        self._scripts_seed = torch.initial_seed()
        self.states = {place: s for place, s in saved.items() if not _is_in(GLOBALS[place], s)}

    def next_start(self, sampling: Sampling) -> Start:
        """Returns `upcoming`, or the epoch that the script gave to the sampler's `set_epoch`."""
        start, told = self.upcoming(), sampling.told_epoch
        if told is None or told == self._told:
            return start
        if start.begun or start.position:
            # Accelerate counts from 0 again after a restart, which is no reason to start over.
            return start if told <= max(start.epoch, self._told or 0) else Start(told)
        return replace(start, epoch=told)

    def begin(
        self,
        start: Start,
        sampling: Sampling,
        generator: torch.Generator | None,
        workers: WorkerStates,
        persists: bool,
    ) -> Epoch:
        """Begins an epoch. It draws from the script's generators just what torch's would."""
        self._follow_reseeding()
        base_seed = start.base_seed if start.begun or persists else None
        if start.version_1:
            sampling = version_1.sampling_of(sampling, start.epoch, **start.version_1)
        if start.begun:
            self.sampler_baseline.restore(sampling.sampler, start.begun["attributes"])
        if self.seed is not None:
            base_seed = hashing.key(self.seed, start.epoch) >> 1
            if sampling.is_stream and not start.begun:
                self.states = random_states.seeded_states(GLOBALS, base_seed)
        if base_seed is None and workers.count and sampling.seed is None:
            self._draw(lambda: sampling.entries(start.epoch))  # torch starts it twice for workers
            base_seed = self._draw(lambda: _base_seed(generator))
        generators = self.generators(sampling, generator)
        states = self.states
        if sampling.seed is not None:
            key = hashing.key(hashing.ORDER, sampling.seed, start.epoch)
            states = random_states.seeded_states(generators, key)
        attributes = self.sampler_baseline.changes(sampling.sampler)
        recording = Recording(generators, states, TORCH if sampling.is_torchs_own else 0)
        epoch = Epoch(start.epoch, sampling, recording, attributes, workers)
        self._open(epoch, start)
        if start.attributes:
            self.sampler_baseline.catch_up(sampling.sampler, start.attributes)
        if base_seed is None:
            base_seed = self._draw(lambda: _base_seed(generator))
        epoch.base_seed = base_seed
        # Persistent workers keep their seed, so their epochs must differ in another way.
        epoch.key = hashing.key(base_seed, start.epoch if persists and self.seed is None else 0)
        if start.begun and start.begun["key"] is not None:
            epoch.key = start.begun["key"]
        return epoch

    def run(self, epoch: Epoch, start: Start, iterator: Any) -> Run:
        """Makes this epoch the current iteration."""
        if self.latest and self.passes is not None:
            self.passes.append(self.latest.epoch.recording.position)
        before = self.current()
        repeats_look = bool(before and before.is_look and not self.next)
        interrupts = before._replace(interrupts=None) if before and before.is_open else None
        self.latest = Run(epoch, start, weakref.ref(iterator), interrupts, repeats_look)
        self.next, self._told = None, epoch.sampling.told_epoch
        return self.latest

    @staticmethod
    def _open(epoch: Epoch, start: Start) -> None:
        if epoch.sampling.is_stream:
            epoch.step = start.step if start.begun and start.workers else 0
        elif begun := start.begun:
            epoch.ahead = {*begun["ahead"]}
            log = begun["log"] if epoch.sampling.seed is None else []
            epoch.resume(start.position, log, begun["drawn"], begun["last"])
        elif start.position:
            epoch.resume(start.position, [], start.position, None)
        else:
            epoch.open()

    def _draw(self, function: Callable[[], Any]) -> Any:
        with random_states.swapped(GLOBALS, self.states):
            return function()

    def _follow_reseeding(self) -> None:
        """Uses a global generator again once the script has restored it, or seeded it anew."""
        for place in [*self.states] if self.seed is None else ():
            generator = GLOBALS[place]
            has_moved = random_states.get(generator) != self._scripts_states[place]
            is_reseeded = has_moved and random_states.was_just_seeded(generator)
            is_reseeded |= place == TORCH and torch.initial_seed() != self._scripts_seed
            if is_reseeded or _is_in(generator, self.states[place]):
                del self.states[place]


def _base_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def _is_in(generator: Any, state: bytes) -> bool:
    return bool(random_states.encode(random_states.get(generator)) == random_states.encode(state))
