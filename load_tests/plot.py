"""The benchmark's picture: a panel for each load, and a bar for each server's best layout."""

from pathlib import Path
from statistics import median

from load_tests.report import MANY
from load_tests.results import Standing

_COLUMNS = 4
_COLOURS = {
    ("fp32", True): "#c3c9cf",
    ("fp32", False): "#5b9bd5",
    ("int8", True): "#8a939c",
    ("int8", False): "#14518a",
}


def plot(results: dict[str, list[Standing]], path: Path) -> None:
    from matplotlib.figure import Figure

    columns, rows = min(len(results), _COLUMNS), -(-len(results) // _COLUMNS)
    figure = Figure(figsize=(3.4 * columns, 0.4 + 3.1 * rows), layout="constrained")
    for place, (load, standings) in enumerate(results.items(), start=1):
        panel, best = figure.add_subplot(rows, columns, place), _best_layouts(standings)
        bars = panel.barh(
            list(best),
            [_rate(standing) for standing in best.values()],
            color=[_COLOURS[standing.precision, standing.is_peer] for standing in best.values()],
        )
        panel.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        panel.set(title=load, xticks=[])
        panel.tick_params(labelsize=8)
        panel.margins(x=0.25)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Requests per second, {MANY} clients: int8 (dark) and fp32 (light)")
    figure.savefig(path, dpi=100)


def _best_layouts(standings: list[Standing]) -> dict[str, Standing]:
    """From the bottom of a panel up: fp32, then int8, each from slow to fast."""
    busy = sorted((standing for standing in standings if MANY in standing.rounds), key=_rate)
    best = {s.name.partition(",")[0] if s.is_peer else s.name: s for s in busy}
    return dict(sorted(best.items(), key=lambda pair: (pair[1].precision, _rate(pair[1]))))


def _rate(standing: Standing) -> float:
    return median(standing.rates(MANY))
