"""Gathers the statistics of all ranks into one table."""

from collections.abc import Iterable, Mapping
from typing import Any

from ingest.errors import ConfigError
from ingest.loader.loader import Loader
from ingest.runtime.ranks import process_group
from ingest.stats import BOTTLENECKS

_PREFIX = "ingest/"


class RankStats(dict[str, float]):
    """A flat dict of numbers that prints as a table."""

    def __init__(self, ranks: list[Mapping[str, Any]]) -> None:
        self._ranks = ranks = sorted(ranks, key=lambda stats: stats["rank"])
        self._slowest = slowest = max(ranks, key=lambda stats: stats["recent_wait_share"])
        figures = {
            "slowest_rank": slowest["rank"],
            "max_wait_share": slowest["recent_wait_share"],
            "images_per_second": sum(stats["recent_images_per_second"] for stats in ranks),
            "skipped": sum(stats["skipped"] for stats in ranks),
        }
        for stats in ranks:
            own = {
                "wait_share": stats["recent_wait_share"],
                "images_per_second": stats["recent_images_per_second"],
                "skipped": stats["skipped"],
                **{f"bottleneck_{name}": int(stats["bottleneck"] == name) for name in BOTTLENECKS},
            }
            figures |= {f"rank{stats['rank']}/{name}": value for name, value in own.items()}
        super().__init__({_PREFIX + name: value for name, value in figures.items()})

    def __str__(self) -> str:
        lines = [
            f"{stats['rank']:>4}  {stats['recent_wait_share']:>6.0%}  "
            f"{stats['recent_images_per_second']:>8,.0f}  {stats['skipped']:>7,}  "
            f"{stats['bottleneck'] or 'not known yet'}"
            for stats in self._ranks
        ]
        verdict = f"Rank {self._slowest['rank']} waits longest. {self._slowest['diagnosis']}"
        return "\n".join(["rank  waited  images/s  skipped  bottleneck", *lines, verdict])


def all_ranks(stats: Loader | Iterable[Mapping[str, Any]]) -> RankStats:
    """Gathers each rank's recent wait for data, rate, slowest stage and skipped samples.

    Args:
        stats: A loader, or a list of each rank's `loader.stats()`. With a loader, every rank must
            call this at the same step, since it gathers through `torch.distributed`.

    Returns:
        A flat dict of numbers, which prints as a table.

    Raises:
        ConfigError: There are several ranks, but no process group.

    >>> batch = next(iter(loader))
    >>> ingest.all_ranks(loader)["ingest/skipped"]
    0
    """
    given = _gathered(stats.stats()) if hasattr(stats, "stats") else stats
    found = [*given] if isinstance(given, Iterable) else []
    if not found or not all(isinstance(one, Mapping) and "rank" in one for one in found):
        raise ConfigError(
            f"all_ranks takes a loader, or a list of each rank's loader.stats(), not {stats!r:.80}"
        )
    if len({one["rank"] for one in found}) < len(found):
        raise ConfigError("all_ranks takes one loader of each rank, but a rank comes twice")
    return RankStats(found)


def _gathered(own: Mapping[str, Any]) -> list[Any]:
    if own["world_size"] == 1:
        return [own]
    if not (distributed := process_group()):
        raise ConfigError(
            f"this is one of {own['world_size']} ranks, and torch.distributed is not initialised. "
            "Gather each rank's loader.stats() yourself, and pass the list"
        )
    found: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(found, dict(own))
    # Under model parallelism, several processes share a rank.
    return [*{one["rank"]: one for one in found}.values()]
