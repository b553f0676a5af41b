"""Start-up time and memory. Each server runs alone, since PSS splits shared pages."""

from concurrent.futures import ThreadPoolExecutor, wait
from statistics import median

from load_tests.contenders import Contender
from load_tests.driver import drive
from load_tests.processes import Server, started
from load_tests.report import MANY


def footprints(items: list[object], entrants: list[Contender], rounds: int) -> list[dict[str, str]]:
    starts: dict[str, list[float]] = {contender.name: [] for contender in entrants}
    peaks = {}
    for _ in range(rounds):
        for contender in entrants:
            with started(contender, "A first text.") as server:
                starts[contender.name].append(server.start_seconds)
                if contender.name not in peaks:
                    peaks[contender.name] = _peak_megabytes(server, items)
    return [
        {
            "Server": name,
            "Seconds to first answer": f"{median(seconds):.1f}",
            "Peak PSS, MB": f"{peaks[name]:.0f}",
        }
        for name, seconds in starts.items()
    ]


def _peak_megabytes(server: Server, items: list[object]) -> float:
    with ThreadPoolExecutor(1) as pool:
        busy, peak = pool.submit(drive, server, items, MANY), 0.0
        while not busy.done():
            wait([busy], 0.25)
            peak = max(peak, server.megabytes())
        busy.result()
    return peak
