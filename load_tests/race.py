"""Interleaved rounds: each server gets the same items while the others are suspended."""

from contextlib import ExitStack
from statistics import mean
from typing import Any

from load_tests.agreement import agreement
from load_tests.contenders import Contender
from load_tests.driver import drive
from load_tests.loads import Load
from load_tests.processes import started
from load_tests.results import Round, Standing

_WARM_UP_ITEMS = 9


def race(
    load: Load,
    entrants: list[Contender],
    rounds: int,
    cores: set[int] | None = None,
    task: str | None = None,
) -> list[Standing]:
    """No server sees an item twice. Given a task, answers are compared with the first entrant's."""
    (first, *warm_up), hands = load.deal(rounds, _WARM_UP_ITEMS)
    standings = [Standing(entrant.name, entrant.precision, entrant.is_peer) for entrant in entrants]
    answers: list[dict[tuple, Any]] = [{} for _ in entrants]
    with ExitStack() as stack:
        servers = [stack.enter_context(started(entrant, first, cores)) for entrant in entrants]
        for server in servers:
            drive(server, warm_up, clients=4)
        for number, hand in enumerate(hands):
            # The order turns round each time, so that drift favours nobody.
            order = list(zip(servers, standings, answers, strict=True))[:: -1 if number % 2 else 1]
            for clients, items in hand.items():
                for server, standing, given in order:
                    if server.contender.clients not in (None, clients):
                        continue
                    run = drive(server, items, clients)
                    standing.rounds.setdefault(clients, []).append(
                        Round(run.seconds, run.latencies)
                    )
                    for index, reply in enumerate(run.replies if task else []):
                        given[number, clients, index] = server.contender.answer(reply)
    for standing, given in zip(standings, answers if task else [], strict=False):
        standing.agreement = mean(agreement(task, given[key], answers[0][key]) for key in given)
    return standings
