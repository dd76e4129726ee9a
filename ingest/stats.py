"""Where a loader's time goes, and what to do about it."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

_REMEMBERED_BATCHES = 1024
_NOTICEABLE_WAIT = 0.1
_NOTICEABLE_TRANSFER = 0.3
_REMEDIES = {
    "storage": "set cache_dir=, move the data closer, or run `ingest pack` on small files",
    "decoding": "add CPU nodes, decode on GPUs with Pool(device='cuda'), or run `ingest pack`",
    "transfer": "normalise on a GPU, decode on the trainer's node, or use smaller images",
}
BOTTLENECKS = *_REMEDIES, "trainer"
_log = logging.getLogger("ingest")


class Times(NamedTuple):
    """The times of one batch, in seconds."""

    trainer: float = 0
    staging: float = 0
    """The wait for this rank's own reading of shards."""
    workers: float = 0
    """The wait for the block to be made."""
    transfer: float = 0
    """The wait for the block to arrive, and to be normalised on the device."""
    read: float = 0
    decode: float = 0


class Stats(dict[str, Any]):
    """What `Loader.stats` returns: a dict of plain JSON data that prints as a report.

    - `rank` and `world_size` say whose figures they are.
    - `batches`, `samples`, `skipped` and `wait_seconds` count from the start.
    - `dropped` counts the samples of all ranks that `last="drop"` has left out of finished epochs.
    - `images_per_second` and `wait_share` leave out the first batch and the time between epochs.
      With `recent_` before them, they cover the later half of the last 1,024 batches.
    - `read_seconds` and `decode_seconds` are summed over the workers, and `transfer_seconds` is
      spent in the trainer's process.
    - `device_share` is the share of samples that a GPU back end made with no help from the CPU.
    - `compiled_core` says whether all workers had the core. It is None until one has made images.
    - `bottleneck` names the slowest stage, and `diagnosis` gives the remedy.

    >>> loader.stats()["skipped"]
    0
    """

    def __str__(self) -> str:
        return (
            f"{self['samples']:,} samples at {self['images_per_second']:,.0f} a second; "
            f"the trainer waited {self['wait_share']:.0%} of the time. "
            f"Reading took {self['read_seconds']:.1f} s, decoding {self['decode_seconds']:.1f} s "
            f"and transfer {self['transfer_seconds']:.1f} s.\n{self['diagnosis']}"
        )


class Meter:
    """Measures a loader. Its rates leave out the start and the time between epochs."""

    def __init__(self) -> None:
        self._batches = self._samples = self._steady_samples = 0
        self.dropped = 0
        """The samples of all ranks that finished epochs have left out."""
        self._waited = 0.0
        self._total, self._steady = np.zeros((2, len(Times._fields)))
        self._recent: deque[tuple[float, ...]] = deque(maxlen=_REMEMBERED_BATCHES)
        self.handed_out = 0.0
        self._made = self._made_on_device = 0
        self._has_warned = False
        self._why_no_core: str | None = None

    def count_places(self, on_host: Sequence[str | None] | None, rows: Sequence[int]) -> None:
        """Counts where rows were made.

        `on_host` is None for the `cpu` back end, and otherwise names what each row ran on the host.
        """
        self._made += len(rows)
        if on_host is None:
            return
        names = [name for row in rows if (name := on_host[row])]
        self._made_on_device += len(rows) - len(names)
        if names and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s runs on the host, which lowers device_share; Pool('cpu') may be faster",
                " and ".join(sorted({*names})),
            )

    def note_core(self, why_not: str | None) -> None:
        """Notes whether a block's worker had the compiled core.

        One worker without it is remembered.
        """
        if why_not is not None and not self._why_no_core:
            self._why_no_core = why_not

    def record(
        self, started: float, times: Times, samples: int, *, is_cold: bool, follows: bool
    ) -> None:
        """Records a batch. `follows` says that the trainer spent the time since the last on it."""
        now = time.perf_counter()
        times = times._replace(
            trainer=started - self.handed_out if follows else 0,
            transfer=now - started - times.staging - times.workers,
        )
        self.handed_out = now
        self._batches += 1
        self._samples += samples
        self._waited += now - started
        self._total += times._replace(transfer=0) if is_cold else times
        if not is_cold:
            self._steady += times
            self._steady_samples += samples
            self._recent.append((*times, samples))

    def stats(self, **known: int) -> Stats:
        """Returns the statistics. `known` holds the figures that are kept elsewhere."""
        total, steady = Times(*self._total.tolist()), Times(*self._steady.tolist())
        elapsed = sum(steady[:4])
        # The later half of the recent batches, since workers start one after another.
        later = [*islice(self._recent.copy(), len(self._recent) // 2, None)]
        *sums, samples = np.sum(later or [(*Times(), 0)], axis=0).tolist()
        recent = Times(*sums)
        lately = sum(recent[:4])
        bottleneck, diagnosis = self._diagnose(recent)
        if why_not := self._why_no_core:
            diagnosis += f" Decoding is slower without the compiled core: {why_not}."
        return Stats(
            **known,
            batches=self._batches,
            samples=self._samples,
            dropped=self.dropped,
            wait_seconds=self._waited,
            images_per_second=self._steady_samples / elapsed if elapsed else 0.0,
            wait_share=1 - steady.trainer / elapsed if elapsed else 0.0,
            recent_images_per_second=samples / lately if lately else 0.0,
            recent_wait_share=1 - recent.trainer / lately if lately else 0.0,
            read_seconds=total.read + total.staging,
            decode_seconds=total.decode,
            transfer_seconds=total.transfer,
            device_share=self._made_on_device / max(self._made, 1),
            compiled_core=None if why_not is None else not why_not,
            bottleneck=bottleneck,
            diagnosis=diagnosis,
        )

    def _diagnose(self, times: Times) -> tuple[str | None, str]:
        if len(self._recent) < 2:
            return None, "Too few batches have been loaded to name a bottleneck."
        elapsed = sum(times[:4])
        starved = times.staging + times.workers
        if starved > max(_NOTICEABLE_WAIT * elapsed, times.transfer / 2):
            is_reading = times.staging > times.workers or times.read > times.decode
            name = "storage" if is_reading else "decoding"
        elif times.transfer > _NOTICEABLE_TRANSFER * elapsed:
            name = "transfer"
        else:
            return "trainer", "The bottleneck is the trainer, so speed up the model's step."
        return name, f"The bottleneck is {name}, so {_REMEDIES[name]}."
