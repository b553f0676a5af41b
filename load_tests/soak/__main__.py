"""Overload, fairness, large requests and faults. Run it on an idle Linux machine."""

import argparse
import gc
import resource
from pathlib import Path

import uvloop

from load_tests import report
from load_tests.loads import make_loads
from load_tests.soak import faults, many, overload, releases, sizes, teams
from load_tests.soak.servers import prepare

_SCENARIOS = {
    "overload": overload.five_times_capacity,
    "fairness": overload.beside_large_requests,
    "teams": teams.beside_a_flood,
    "growth": sizes.one_and_ten_times,
    "long-texts": sizes.long_texts,
    "extremes": sizes.largest_requests,
    "faults": faults.under_load,
    "releases": releases.switching,
    "shadow": releases.beside_a_shadow,
    "many": many.within_a_budget,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", type=Path, help="a data file with a sentence in `text`")
    parser.add_argument("--sections", nargs="+", choices=_SCENARIOS, default=_SCENARIOS)
    arguments = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    texts = make_loads(arguments.short, None, None)[0].items
    prepare()
    gc.disable()  # Its pauses here would be counted as the server's.
    for section in arguments.sections:
        report.print_table(section, uvloop.run(_SCENARIOS[section](texts)))


main()
