"""Interleaved rounds: each server gets the same items while the others are suspended."""

from contextlib import ExitStack
from math import ceil
from statistics import mean
from typing import Any

from load_tests.agreement import agreement
from load_tests.contenders import Contender
from load_tests.driver import drive
from load_tests.loads import Load
from load_tests.processes import started
from load_tests.results import Round, Standing

# Of a round. OpenVINO and oneDNN compile kernels for each shape that is new to them.
_WARM_UP_SHARE = 0.3

Answers = dict[tuple[int, int, int], Any]
"""By round, number of clients and place."""


def race(
    load: Load,
    entrants: list[Contender],
    rounds: int,
    cores: set[int] | None = None,
    task: str | None = None,
) -> list[Standing]:
    """Given a task, answers are compared with the first entrant's."""
    *hands, warm_up = load.deal(rounds + 1)
    first = load.first_item or load.items[0]
    standings = [Standing(entrant.name, entrant.precision, entrant.is_peer) for entrant in entrants]
    answers: list[Answers] = [{} for _ in entrants]
    with ExitStack() as stack:
        servers = [stack.enter_context(started(entrant, first, cores)) for entrant in entrants]
        for clients, items in warm_up.items():
            for server in servers:
                if server.contender.is_for(clients):
                    drive(server, items[: ceil(len(items) * _WARM_UP_SHARE)], clients)
        for number, hand in enumerate(hands):
            # The order turns round each time, so that drift favours nobody.
            order = list(zip(servers, standings, answers, strict=True))[:: -1 if number % 2 else 1]
            for clients, items in hand.items():
                for server, standing, given in order:
                    if not server.contender.is_for(clients):
                        continue
                    run = drive(server, items, clients)
                    standing.rounds.setdefault(clients, []).append(
                        Round(run.seconds, run.latencies)
                    )
                    for index, reply in enumerate(run.replies if task else []):
                        given[number, clients, index] = server.contender.answer(reply)
    if task:
        _compare(task, standings, answers)
    return standings


def _compare(task: str, standings: list[Standing], answers: list[Answers]) -> None:
    def share(given: Answers, reference: Answers) -> float:
        return mean(agreement(task, given[key], reference[key]) for key in given)

    named = {standing.name: given for standing, given in zip(standings, answers, strict=True)}
    for standing in standings:
        standing.agreement = share(named[standing.name], answers[0])
        if not standing.is_peer and "Berth fp32" in named:
            standing.agreement_with_berth = share(named[standing.name], named["Berth fp32"])
