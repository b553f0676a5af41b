"""The benchmark's tables and its plot. Every figure is a median over the rounds."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, median

import numpy as np

from load_tests.contenders import Contender
from load_tests.driver import Run


@dataclass
class Standing:
    """One contender on one load."""

    contender: Contender
    runs: dict[int, list[Run]] = field(default_factory=dict)
    """By number of clients, then by round."""
    same_answers: list[bool] = field(default_factory=list)
    ceiling_shares: list[float] = field(default_factory=list)

    def rates(self) -> list[float]:
        return [run.per_second for run in self.runs[max(self.runs)]]

    def milliseconds(self, clients: int, percentile: int) -> list[float]:
        return [1000 * np.percentile(run.latencies, percentile) for run in self.runs[clients]]


def print_table(title: str, rows: list[dict[str, str]]) -> None:
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    print(f"\n### {title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def print_load(name: str, standings: list[Standing]) -> None:
    """Ratios are to the best fp32 peer in each column, taken round by round."""
    peers = [standing for standing in standings if standing.contender.is_peer]
    peers = [peer for peer in peers if peer.contender.exact] or peers
    best_rates = max((peer.rates() for peer in peers), key=median)
    rows = []
    for standing in standings:
        row = {"Server": standing.contender.name}
        for clients in standing.runs:
            p50, p99 = (median(standing.milliseconds(clients, p)) for p in (50, 99))
            row[f"p50 / p99 ms, {clients} client{'s' * (clients > 1)}"] = f"{p50:.0f} / {p99:.0f}"
            if clients == 1:
                best = min((peer.milliseconds(1, 50) for peer in peers), key=median)
                row["p50 ratio"] = _ratio(standing.milliseconds(1, 50), best)
        row["Requests/s"] = f"{median(standing.rates()):.1f}"
        row["Requests/s ratio"] = _ratio(standing.rates(), best_rates)
        if standing.same_answers:
            row["Same answer"] = f"{mean(standing.same_answers):.1%}"
            shares = standing.ceiling_shares
            row["Of ceiling"] = f"{median(shares):.0%}" if shares else ""
        rows.append(row)
    print_table(name, rows)


def _ratio(ours: list[float], theirs: list[float]) -> str:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def plot(results: dict[str, list[Standing]], path: Path) -> None:
    from matplotlib.figure import Figure

    names = list(
        dict.fromkeys(s.contender.name for standings in results.values() for s in standings)
    )
    figure = Figure(figsize=(2.5 + 2.2 * len(results), 3.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, (load, standings) in zip(panels, results.items(), strict=True):
        bars = panel.barh(
            [names.index(standing.contender.name) for standing in standings],
            [median(standing.rates()) for standing in standings],
            color=["#b0b7bf" if s.contender.is_peer else "#1f6fb2" for s in standings],
        )
        panel.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        panel.set(title=load, xticks=[], yticks=range(len(names)), yticklabels=names)
        panel.margins(x=0.2)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle("Requests per second, 32 clients")
    figure.savefig(path, dpi=110)
