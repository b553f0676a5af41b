"""Berth against its peers, on loopback, in interleaved rounds. Run it on an idle Linux machine."""

import argparse
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median

from load_tests import ceiling, models, report
from load_tests.contenders import Contender, contenders
from load_tests.driver import Run, drive
from load_tests.loads import Load, make_loads
from load_tests.processes import Server, one_core_apart, started

_WARM_UP_ITEMS = 9
_FOOTPRINT_REQUESTS = 200
_SECTIONS = ["short", "mixed", "answers", "masks", "gateway", "footprint"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", type=Path, help="JSON Lines with a sentence in `text`")
    parser.add_argument("--mixed", type=Path, help="JSON Lines with texts of all lengths in `text`")
    parser.add_argument("--questions", type=Path, help="JSON Lines with `question` and `context`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sections", nargs="+", choices=_SECTIONS, default=_SECTIONS)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of contenders' names")
    parser.add_argument("--plot", type=Path, default=models.WORKSPACE / "throughput.png")
    arguments = parser.parse_args()
    loads = {
        load.name: load
        for load in make_loads(arguments.short, arguments.mixed, arguments.questions)
    }
    loads["footprint"] = loads["mixed"]
    for task in dict.fromkeys(loads[section].task for section in arguments.sections):
        models.prepare(task)

    results = {}
    for section in arguments.sections:
        load = loads[section]
        everyone = contenders(load.task)
        chosen = [
            c for c in everyone if c is everyone[0] or any(p in c.name for p in arguments.only)
        ]
        if section == "footprint":
            _print_footprints(load, chosen, arguments.rounds)
        elif section == "gateway":
            report.print_load(section, _race_on_one_core(load, everyone, arguments.rounds))
        else:
            ceilings: dict[str, list[float]] = {"fp32": [], "int8": []}
            results[section] = race(load, chosen, arguments.rounds, ceilings=ceilings)
            _compare(load.task, results[section], ceilings)
            report.print_load(section, results[section])
            _check_answers(results[section])
    if results:
        report.plot(results, arguments.plot)


def race(
    load: Load,
    entrants: list[Contender],
    rounds: int,
    cores: set[int] | None = None,
    ceilings: dict[str, list[float]] | None = None,
) -> list[report.Standing]:
    """Within a round all get the same items, and no server ever sees an item twice.

    `ceilings` gains the machine's own rate for each of its precisions, after each round.
    """
    (first, *warm_up), hands = load.deal(rounds, _WARM_UP_ITEMS)
    standings = [report.Standing(contender) for contender in entrants]
    with ExitStack() as stack:
        servers = [stack.enter_context(started(contender, first, cores)) for contender in entrants]
        for server in servers:
            drive(server, warm_up, clients=4)
        for number, hand in enumerate(hands):
            # The order turns round each time, so that drift favours nobody.
            order = list(zip(servers, standings, strict=True))[:: -1 if number % 2 else 1]
            for clients, items in hand.items():
                for server, standing in order:
                    standing.runs.setdefault(clients, []).append(drive(server, items, clients))
            for precision, measured in (ceilings or {}).items():
                measured.append(ceiling.operations_per_second(precision))
    return standings


def _race_on_one_core(load: Load, entrants: list[Contender], rounds: int) -> list[report.Standing]:
    with one_core_apart() as core:
        return race(load, entrants, rounds, core)


def _compare(task: str, standings: list[report.Standing], ceilings: dict[str, list[float]]) -> None:
    def answers(standing: report.Standing) -> list[object]:
        runs = [run for runs in standing.runs.values() for run in runs]
        return [standing.contender.answer(reply) for run in runs for reply in run.replies]

    def achieved(run: Run) -> float:
        tokens = sum(reply["usage"]["tokens"] for reply in run.replies)
        return ceiling.operations(task, tokens) / run.seconds

    for standing in standings:
        pairs = zip(answers(standing), answers(standings[0]), strict=True)
        standing.same_answers = [ours == theirs for ours, theirs in pairs]
        if not standing.contender.is_peer:
            limit = median(ceilings["fp32" if standing.contender.exact else "int8"])
            standing.ceiling_shares = [achieved(run) / limit for run in standing.runs[32]]
    limits = (f"{median(rates) / 1e9:.0f} in {precision}" for precision, rates in ceilings.items())
    print(f"\nCeiling, in billions of operations a second: {', '.join(limits)}")


def _check_answers(standings: list[report.Standing]) -> None:
    for standing in standings:
        contender = standing.contender
        # A quantized peer is as accurate as it is. That is for the table to show.
        least = 0.95 if contender.exact else 0.0 if contender.is_peer else 0.85
        if mean(standing.same_answers) < least:
            raise SystemExit(f"{standing.contender.name} gave wrong answers.")


def _print_footprints(load: Load, entrants: list[Contender], rounds: int) -> None:
    """Each server runs alone here, since PSS splits shared pages between processes."""
    starts: dict[str, list[float]] = {contender.name: [] for contender in entrants}
    peaks = {}
    for _ in range(rounds):
        for contender in entrants:
            with started(contender, "A first text.") as server:
                starts[contender.name].append(server.start_seconds)
                if contender.name not in peaks:
                    peaks[contender.name] = _peak_megabytes(
                        server, load.items[:_FOOTPRINT_REQUESTS]
                    )
    rows = [
        {
            "Server": name,
            "Seconds to first answer": f"{median(seconds):.1f}",
            "Peak PSS, MB": f"{peaks[name]:.0f}",
        }
        for name, seconds in starts.items()
    ]
    report.print_table("footprint", rows)


def _peak_megabytes(server: Server, items: list[object]) -> float:
    with ThreadPoolExecutor(1) as pool:
        busy, peak = pool.submit(drive, server, items, 32), 0.0
        while not busy.done():
            wait([busy], 0.25)
            peak = max(peak, server.megabytes())
        busy.result()
    return peak


if __name__ == "__main__":
    main()
