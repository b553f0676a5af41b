"""Berth against its peers, on loopback, in interleaved rounds. Run it on an idle Linux machine."""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from load_tests import models, report, results
from load_tests.agreement import least_agreement
from load_tests.contenders import Contender, contenders
from load_tests.footprint import footprints
from load_tests.loads import Load, make_loads
from load_tests.plot import plot, plot_for_readme
from load_tests.processes import one_core_apart
from load_tests.race import race

_RACES = [
    *("short", "mixed", "answers", "masks", "embeddings"),
    *("rerank", "deberta", "modernbert", "documents"),
]
_SECTIONS = [*_RACES, "gateway", "footprint"]
_FOOTPRINT_REQUESTS = 200


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--short", type=Path, help="JSON Lines with a sentence in `text`")
    add("--mixed", type=Path, help="JSON Lines with texts of all lengths in `text`")
    add("--questions", type=Path, help="JSON Lines with `question` and `context`")
    add("--rounds", type=int, default=3)
    add("--sections", nargs="+", choices=_SECTIONS, default=_SECTIONS)
    add("--only", nargs="+", help="parts of contenders' names")
    add("--requests", type=int, help="the most requests in a round, for a quick trial")
    add("--everyone", action="store_true", help="every peer, in every layout, in every column")
    add("--prepare", action="store_true", help="make the models, and measure nothing")
    add("--export-again", nargs="+", choices=models.VARIANTS, default=[], help="Berth's models")
    add("--report", action="store_true", help="print the saved results, and measure nothing")
    return parser.parse_args()


def main() -> None:
    arguments = _arguments()
    # A trial lacks peers or requests, so it must not replace a full result.
    folder = models.WORKSPACE / ("trial" if arguments.only or arguments.requests else "results")
    faults = []
    if arguments.report:
        _print_saved(folder, arguments.sections)
    else:
        faults = _run(arguments, folder)
    if not arguments.prepare and (saved := results.saved(folder, _RACES)):
        report.print_summary(saved)
        plot(saved, folder / "throughput.png")
        if "short" in saved:
            plot_for_readme(saved["short"], folder / "benchmark.svg")
    if faults:
        raise SystemExit("\n".join(faults))


def _run(arguments: argparse.Namespace, folder: Path) -> list[str]:
    """Returns what went wrong: one section's fault does not cost the others' results."""
    made = make_loads(arguments.short, arguments.mixed, arguments.questions)
    loads = {load.name: load for load in made}
    loads["footprint"] = replace(loads["mixed"], requests={report.MANY: _FOOTPRINT_REQUESTS})
    fields = {section: _field(section, loads[section], arguments) for section in arguments.sections}
    faults = _prepare([(loads[s].model, field) for s, field in fields.items()], arguments)
    for section, field in {} if arguments.prepare else fields.items():
        load, begun = loads[section], time.monotonic()
        if arguments.requests:
            load = load.at_most(arguments.requests)
        entrants = [c for c in field if (load.model, c.needs) not in faults]
        try:
            _measure(section, load, entrants, arguments.rounds, folder)
        except (Exception, SystemExit) as error:
            faults[section, ""] = f"{section} failed: {error!r}"
            print(faults[section, ""], file=sys.stderr)
        print(f"\n{section} took {time.monotonic() - begun:.0f} s.", flush=True)
    return list(faults.values())


def _field(section: str, load: Load, arguments: argparse.Namespace) -> list[Contender]:
    reference, *others = contenders(load, arguments.everyone)
    if section == "footprint":  # Batching only adds to a library's memory.
        others = [c for c in others if arguments.everyone or c.clients != report.MANY]
    if arguments.only and section != "gateway":
        others = [c for c in others if any(part in c.name for part in arguments.only)]
    return [reference, *others]


def _prepare(
    fields: list[tuple[str, list[Contender]]], arguments: argparse.Namespace
) -> dict[tuple[str, str], str]:
    """Returns a message for each model and format that could not be made."""
    faults = {}
    needed = dict.fromkeys((name, c.needs) for name, field in fields for c in field if c.needs)
    for name, needs in needed:
        try:
            models.prepare(name, needs, again=needs in arguments.export_again)
        except subprocess.CalledProcessError:
            faults[name, needs] = f"{name} could not be made as {needs}, and was left out."
    return faults


def _measure(section: str, load: Load, entrants: list[Contender], rounds: int, to: Path) -> None:
    if section == "footprint":
        rows = footprints(load.items[: load.requests[report.MANY]], entrants, rounds)
        report.print_table(section, rows)
        to.mkdir(parents=True, exist_ok=True)
        (to / "footprint.json").write_text(json.dumps(rows))
        return
    task = None
    if section == "gateway":
        with one_core_apart() as core:
            standings = race(load, entrants, rounds, core)
    else:
        task = models.MODELS[load.model].task
        standings = race(load, entrants, rounds, task=task)
    report.print_load(section, standings)
    results.save(to, section, standings)
    for each in standings if task else []:
        if each.agreement < least_agreement(task, each.precision, each.is_peer):
            raise SystemExit(f"{each.name} gave wrong answers.")


def _print_saved(folder: Path, sections: list[str]) -> None:
    races = [section for section in sections if section != "footprint"]
    for section, standings in results.saved(folder, races).items():
        report.print_load(section, standings)
    if "footprint" in sections and (folder / "footprint.json").exists():
        report.print_table("footprint", json.loads((folder / "footprint.json").read_text()))


if __name__ == "__main__":
    main()
