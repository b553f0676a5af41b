"""The benchmark's charts, with a bar for each server in its best layout."""

from pathlib import Path
from statistics import median

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from load_tests.report import MANY
from load_tests.results import Standing

_COLUMNS = 3
_COLOURS = {
    ("fp32", True): "#c3c9cf",
    ("fp32", False): "#5b9bd5",
    ("int8", True): "#8a939c",
    ("int8", False): "#14518a",
}
_KNOWN_AS = {
    "stock ONNX": "ONNX Runtime",
    "quantize_dynamic": "ONNX Runtime",
    "fused ONNX": "ONNX Runtime, fused",
    "OpenVINO NNCF": "OpenVINO",
    "pipeline": "transformers",
}


def plot(results: dict[str, list[Standing]], path: Path) -> None:
    """Draws a panel for each load."""
    columns, rows = min(len(results), _COLUMNS), -(-len(results) // _COLUMNS)
    figure = Figure(figsize=(3.8 * columns, 0.4 + 3.1 * rows), layout="constrained")
    for place, (load, standings) in enumerate(results.items(), start=1):
        _draw_bars(figure.add_subplot(rows, columns, place), load, _best_layouts(standings))
    figure.suptitle(f"Requests per second, {MANY} clients: int8 (dark) and fp32 (light)")
    figure.savefig(path, dpi=100)


def plot_for_readme(short_texts: list[Standing], path: Path) -> None:
    """Draws Berth, with default settings, beside its peers: a panel for each precision."""
    figure = Figure(figsize=(8.4, 2.6), layout="constrained")
    for panel, precision in zip(figure.subplots(1, 2, sharex=True), ("fp32", "int8"), strict=True):
        servers = {
            name.removesuffix(f" {precision}"): standing
            for name, standing in _best_layouts(short_texts).items()
            if standing.precision == precision and "," not in name
        }
        _draw_bars(panel, precision, {_KNOWN_AS.get(n, n): each for n, each in servers.items()})
    figure.suptitle(f"Requests per second: DistilBERT over HTTP, short texts, {MANY} clients")
    # The file then changes only when a figure does.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "berth"}):
        figure.savefig(path, metadata={"Date": None})


def _draw_bars(panel: Axes, title: str, servers: dict[str, Standing]) -> None:
    rates = [_rate(standing) for standing in servers.values()]
    colours = [_COLOURS[standing.precision, standing.is_peer] for standing in servers.values()]
    panel.bar_label(panel.barh(list(servers), rates, color=colours), fmt="%.3g", padding=2)
    panel.set(title=title, xticks=[])
    panel.margins(x=0.25)
    panel.spines[["top", "right", "bottom"]].set_visible(False)


def _best_layouts(standings: list[Standing]) -> dict[str, Standing]:
    """From the bottom of a panel up: fp32, then int8, each from slow to fast."""
    busy = sorted((standing for standing in standings if MANY in standing.rounds), key=_rate)
    best = {s.name.partition(",")[0] if s.is_peer else s.name: s for s in busy}
    return dict(sorted(best.items(), key=lambda pair: (pair[1].precision, _rate(pair[1]))))


def _rate(standing: Standing) -> float:
    return median(standing.rates(MANY))
