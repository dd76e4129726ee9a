"""The comparison's results as tables and as a chart."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

OURS = "ours", "pack", "tensorflow"
# The work, our loader, the peers of which the fastest counts, and the least ratio.
TARGETS = [
    ("imagenet", "ours", ["tfdata"], 3.8),
    ("imagenet", "ours", ["grain", "grain-processes"], 2),
    ("imagenet", "ours", ["dali"], 2.7),
    ("imagenet", "ours", ["dataloader"], 7),
    ("imagenet", "pack", ["tfdata"], 4.5),
    ("imagenet", "tensorflow", ["tfdata"], 1.8),
    ("simclr", "ours", ["tfdata", "grain", "spdl"], 3),
    ("upright", "ours", ["dataloader"], 5),
    ("rotated", "ours", ["dataloader"], 5),
    ("randaugment", "ours", ["timm"], 3),
]


@dataclass
class Rounds:
    label: str
    rates: list[float] = field(default_factory=list)
    """Images a second."""
    costs: list[float] = field(default_factory=list)
    """Milliseconds of CPU time for each image."""

    @property
    def rate(self) -> float:
        return median(self.rates)

    def cells(self, digits: int = 0) -> list[str]:
        least, most = min(self.rates), max(self.rates)
        return [f"{self.rate:,.{digits}f}", f"{least:,.{digits}f} to {most:,.{digits}f}"]


def markdown(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))


def loaders(results: dict[str, Rounds]) -> str:
    ours, rows = results.get("ours"), []
    for name, one in results.items():
        ratio = f"{ours.rate / one.rate:.2f}×" if ours and name not in OURS else ""
        rows.append([one.label, *one.cells(), f"{median(one.costs):.2f}", ratio])
    return markdown(["Loader", "images/s", "Range", "CPU ms each", "ingest is faster by"], rows)


def targets(results: dict[str, dict[str, Rounds]]) -> str:
    """Those whose loaders have run."""
    rows = []
    for work, name, peer_names, least in TARGETS:
        found = results.get(work, {})
        if name in found and (peers := [found[peer] for peer in peer_names if peer in found]):
            peer = max(peers, key=lambda one: one.rate)
            ratio = found[name].rate / peer.rate
            verdict = f"{least}×: {'met' if ratio >= least else '**missed**'}"
            rows.append([work, found[name].label, peer.label, f"{ratio:.2f}×", verdict])
    return markdown(["Work", "Loader", "Peer", "Faster by", "Target"], rows)


def chart(results: Sequence[Rounds], path: str) -> None:
    from matplotlib.figure import Figure

    results = sorted(results, key=lambda one: one.rate)
    labels, rates = [one.label for one in results], [one.rate for one in results]
    ranges = [[abs(end(one.rates) - one.rate) for one in results] for end in (min, max)]
    axes = Figure((7, 0.8 + 0.3 * len(results)), layout="constrained").subplots()
    colours = ["#1f6fb2" if label.startswith("ingest") else "#b8bec4" for label in labels]
    bars = axes.barh(labels, rates, xerr=ranges, color=colours, error_kw={"lw": 0.8})
    axes.bar_label(bars, [f"{rate:,.0f}" for rate in rates], padding=4)
    axes.set_xlabel("images a second: median and range")
    axes.margins(x=0.1, y=0.02)
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(path, dpi=140)
