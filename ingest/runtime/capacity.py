"""What a cluster has left once its actors and placement groups have taken their part.

Ray's `available_resources` cannot tell that, because it also subtracts passing tasks.
"""

from collections import Counter
from dataclasses import dataclass

DECODE_ACTOR = "IngestDecode"


@dataclass(frozen=True)
class Capacity:
    total: dict[str, Counter[str]]
    held: dict[str, Counter[str]]
    decoding_gpus: Counter[str]
    """The part of each node's held GPUs that ingest's own pools hold."""
    autoscales: bool
    own_node: str | None
    """This process's node, or None if no other process shares the capacity."""
    scratch: str = ""
    """A folder of ours among the files that Ray keeps for this cluster on each node."""

    def free(self, resource: str) -> list[float]:
        return [
            max(0.0, round(total[resource] - self.held[node][resource], 4))
            for node, total in self.total.items()
        ]

    def slots(self, resource: str, each: float, avoid: tuple[str, ...] = ()) -> int:
        nodes = zip(self.total, self.free(resource), strict=True)
        return sum(int(free / each + 1e-6) for node, free in nodes if node not in avoid)

    def spare_gpus(self, *, real_only: bool, avoid: tuple[str, ...] = ()) -> float:
        """Counts GPUs that are free or used for decoding.

        Ray gives only a real GPU an accelerator type.
        """
        return sum(
            free + self.decoding_gpus[node]
            for (node, total), free in zip(self.total.items(), self.free("GPU"), strict=True)
            if node not in avoid
            if not real_only or any(name.startswith("accelerator_type:") for name in total)
        )

    def sum(self, resource: str) -> float:
        return sum(total[resource] for total in self.total.values())

    def arithmetic(self, resource: str) -> str:
        total, free = self.sum(resource), self.free(resource)
        return (
            f"the cluster has {total:g} {resource}s, trainers and other actors hold "
            f"{total - sum(free):g}, which leaves {sum(free):g}"
            + (f" (at most {max(free):g} on one node)" if sum(free) > max(free) else "")
        )


NO_CLUSTER = Capacity({}, {}, Counter(), autoscales=False, own_node=None)
