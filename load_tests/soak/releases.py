"""Promotions, rollbacks and a shadow under load, by the real commands."""

import asyncio
import os
import random
import shutil
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from load_tests import models
from load_tests.report import spread
from load_tests.soak.servers import SENTIMENT, Berth, Row, Send, berth, expect, timed

_ROUNDS = 10


async def switching(texts: list[str]) -> list[Row]:
    rows = []
    for flags in ([], ["--workers=2"]):
        with _two_versions() as root:
            async with (
                berth(*flags, repository=root) as server,
                _load(server, texts, 4) as outcomes,
            ):
                await _until_live(server, root, 1, "rollback")  # No promotion has left a standby.
                promotions, rollbacks = [], []
                for _ in range(_ROUNDS):
                    promotions.append((await timed(_until_live(server, root, 2, "promote")))[1])
                    rollbacks.append((await timed(_until_live(server, root, 1, "rollback")))[1])
                rng = random.Random(0)
                for command in ("promote", "rollback") * _ROUNDS:
                    await _run(root, command, kill_after=rng.uniform(0.2, 1) * median(rollbacks))
            rows.append(
                {
                    "Server": " ".join(flags) or "One process",
                    "Answered": str(sum(status == 200 for status, _ in outcomes)),
                    "Failed": str(sum(status != 200 for status, _ in outcomes)),
                    "Promotion, s": spread(promotions, ".1f"),
                    "Rollback, s": spread(rollbacks, ".1f"),
                }
            )
    return rows


async def beside_a_shadow(texts: list[str]) -> list[Row]:
    """Each figure is with a shadow over without one, in rounds that take turns."""
    loads = {"1 client, 50 ms apart": (1, 0.05), "1 client": (1, 0), "16 clients": (16, 0)}
    rows = []
    with _two_versions() as root:
        async with berth(repository=root) as server:
            for name, (clients, pause) in loads.items():
                ratios, before = [], await _shadowed(server)
                for _ in range(5):
                    figures = []
                    for command, count in (("shadow", 2), ("rollback", 1)):
                        await _run(root, command)
                        while len((await _json(server, "/v1/models"))["data"]) != count:
                            await asyncio.sleep(0.1)
                        await asyncio.sleep(1)
                        async with _load(server, texts, clients, pause, ["HTTP"]) as outcomes:
                            await asyncio.sleep(4)
                        seconds = [seconds for _, seconds in outcomes]
                        figures.append([len(seconds), *np.percentile(seconds, [50, 99])])
                    ratios.append(np.divide(*figures))
                skipped, offered = np.subtract(await _shadowed(server), before)
                middle = [f"{ratio:.2f}" for ratio in np.median(ratios, axis=0)]
                rows.append(
                    dict(zip(("Load", "Throughput", "p50", "p99"), [name, *middle], strict=True))
                    | {"Copied": f"{1 - skipped / offered:.0%}"}
                )
    return rows


@contextmanager
def _two_versions() -> Iterator[Path]:
    source = max((models.REPOSITORY / SENTIMENT).glob("[0-9]*"))
    with TemporaryDirectory(dir=models.WORKSPACE) as root:
        for version in "12":
            shutil.copytree(source, Path(root, SENTIMENT, version), copy_function=os.link)
        yield Path(root)


@asynccontextmanager
async def _load(
    server: Berth, texts: list[str], clients: int, pause: float = 0, over: list[str] | None = None
) -> AsyncIterator[list[tuple[int, float]]]:
    """So many clients on each listener."""
    deck, outcomes, sending = cycle(texts), [], True

    async def client(send: Send) -> None:
        while sending:
            outcomes.append(await timed(send(next(deck))))
            await asyncio.sleep(pause)

    async with asyncio.TaskGroup() as group:
        for listener in (over or list(server.listeners)) * clients:
            group.create_task(client(server.listeners[listener]))
        yield outcomes
        sending = False


async def _run(root: Path, command: str, kill_after: float | None = None) -> None:
    arguments = {
        "rollback": ["rollback", SENTIMENT],
        "promote": ["promote", f"{SENTIMENT}@2"],
        "shadow": ["promote", f"{SENTIMENT}@1", "--shadow"],
    }[command]
    quiet = dict.fromkeys(("stdout", "stderr"), asyncio.subprocess.DEVNULL)
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "berth", *arguments, f"--repo={root}", **quiet
    )
    try:
        status = await asyncio.wait_for(process.wait(), kill_after)
        expect(0 if kill_after else status, 0)
    except TimeoutError:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def _until_live(server: Berth, root: Path, version: int, command: str) -> int:
    """From starting the command until the server answers with that version."""
    await _run(root, command)
    deadline = time.monotonic() + 60
    while (await _json(server, f"/v1/models/{SENTIMENT}"))["version"] != version:
        if time.monotonic() > deadline:
            raise SystemExit(f"The server did not follow {command}.")
        await asyncio.sleep(0.02)
    return 200


async def _json(server: Berth, path: str) -> dict:
    async with server.session.get(path) as reply:
        return await reply.json()


async def _shadowed(server: Berth) -> tuple[float, float]:
    """The inputs that were skipped, and all that were offered."""
    return (
        await server.metric("berth_shadow_inputs_total", 'outcome="skipped"'),
        await server.metric("berth_shadow_inputs_total"),
    )
