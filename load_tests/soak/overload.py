"""More work than the server can do, and large requests beside small ones."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from itertools import cycle
from statistics import median
from typing import Any

import numpy as np

from load_tests.processes import one_core_apart
from load_tests.soak.servers import ANSWERS, SENTIMENT, Berth, Row, Send, berth, expect, timed

_ROUNDS = 3
_PEAK_SECONDS = 8
# At five times capacity the default queue is full after 8 s. Only what follows is counted.
_FILLING_SECONDS = 10
_FULL_SECONDS = 10
_BESIDE_SECONDS = 20


async def five_times_capacity(texts: list[str]) -> list[Row]:
    rows = []
    rounds: dict[str, list[dict[str, float]]] = defaultdict(list)
    # Making the load takes an eighth of two cores, which must not come out of the server's.
    with one_core_apart() as core:
        async with berth(f"--model={SENTIMENT}", cores=core) as server:
            for name, send in [*server.listeners.items()] * _ROUNDS:
                peak = await _peak(send, texts)
                rounds[name].append(await _flood(server, send, texts, peak))
    for name, measured in rounds.items():
        row = {"Listener": name}
        for heading in measured[0]:
            values = [figures[heading] for figures in measured]
            digits = 2 if max(values) < 10 else 0
            row[heading] = "{:.{d}f} ({:.{d}f}-{:.{d}f})".format(
                median(values), min(values), max(values), d=digits
            )
        rows.append(row)
    return rows


async def _peak(send: Send, texts: list[str]) -> float:
    """Answers a second for 64 closed-loop clients."""
    deck, answered, begun = cycle(texts), 0, time.perf_counter()

    async def client() -> None:
        nonlocal answered
        while time.perf_counter() - begun < _PEAK_SECONDS:
            expect(await send(next(deck)))
            answered += 1

    await asyncio.gather(*(client() for _ in range(64)))
    return answered / (time.perf_counter() - begun)


async def _flood(server: Berth, send: Send, texts: list[str], peak: float) -> dict[str, float]:
    """Open loop: requests leave on time whatever became of the earlier ones."""
    deck = cycle(texts)
    outcomes: list[tuple[int, float]] = []
    probes: list[tuple[int, float]] = []

    async def request() -> None:
        outcomes.append(await timed(send(next(deck))))

    async def probe() -> None:
        probes.append(await timed(server.status("/health/ready")))

    senders = [asyncio.create_task(_every(1 / (5 * peak), request))]
    senders.append(asyncio.create_task(_every(0.1, probe)))
    await asyncio.sleep(_FILLING_SECONDS)
    outcomes.clear()
    memory_when_full, begun = server.memory(), time.perf_counter()
    await asyncio.sleep(_FULL_SECONDS)
    seconds, memory = time.perf_counter() - begun, server.memory()
    counts = Counter(status for status, _ in outcomes)
    refusals = [waited for status, waited in outcomes if status == 429]
    for sender in senders:
        sender.cancel()
    await asyncio.wait(senders)
    expect(await send(texts[0]))  # Comes back once the server has dropped the abandoned work.
    return {
        "Peak, answers/s": peak,
        "Share of peak": counts[200] / seconds / peak,
        "Refused/s": counts[429] / seconds,
        "Other outcomes": counts.total() - counts[200] - counts[429] + _failed(probes),
        "429 p99, ms": np.percentile(refusals, 99) * 1000,
        "Health p99, ms": np.percentile([waited for _, waited in probes], 99) * 1000,
        "RSS, MB": memory,
        "Growth while full, MB": memory - memory_when_full,
    }


def _failed(outcomes: list[tuple[int, float]]) -> int:
    return sum(status != 200 for status, _ in outcomes)


async def _every(seconds: float, start: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Until it is cancelled, which cancels what it started."""
    async with asyncio.TaskGroup() as group:
        begun, count = time.perf_counter(), 0
        while True:
            await asyncio.sleep(max(0.005, seconds))
            while count < (time.perf_counter() - begun) / seconds:
                group.create_task(start())
                count += 1


async def beside_large_requests(texts: list[str]) -> list[Row]:
    sentences = [text for text, _ in zip(cycle(texts), range(1000), strict=False)]
    long_text = " ".join(texts[:40])
    question = {"question": "Was it good?", "context": " ".join(texts[:400])}
    neighbours = {
        "1,000 sentences": ("/v1/classify", {"inputs": sentences}),
        "1,000 texts of 512 tokens": (
            "/v1/classify",
            {"inputs": [long_text[:3000]] * 1000, "overflow": "truncate"},
        ),
        "Another model, on a long context": ("/v1/answer", {"inputs": question}),
    }
    rows = []
    async with berth(f"--model={SENTIMENT}", f"--model={ANSWERS}") as server:
        for neighbour, (path, body) in neighbours.items():
            busy = asyncio.create_task(_repeat(partial(server.status, path, body)))
            await asyncio.sleep(2)
            waits = await asyncio.gather(*(_waits(s, texts) for s in server.listeners.values()))
            busy.cancel()
            row = {"Beside": neighbour}
            for name, seconds in zip(server.listeners, waits, strict=True):
                row[f"{name} p50 / p95, ms"] = "{:.0f} / {:.0f}".format(
                    *np.percentile(seconds, [50, 95]) * 1000
                )
            rows.append(row)
    return rows


async def _repeat(call: Callable[[], Awaitable[int]]) -> None:
    while True:
        expect(await call())


async def _waits(send: Send, texts: list[str]) -> list[float]:
    """Sent on a clock of their own, so that they meet batches at every stage."""
    deck, waits = cycle(texts), []

    async def request() -> None:
        status, seconds = await timed(send(next(deck)))
        expect(status)
        waits.append(seconds)

    async with asyncio.TaskGroup() as group:
        for _ in range(_BESIDE_SECONDS * 3):
            group.create_task(request())
            await asyncio.sleep(1 / 3)
    return waits
