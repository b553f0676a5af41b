"""What clients see while something goes wrong."""

import asyncio
import os
import shutil
import signal
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import numpy as np

from berth.repository.layout import GRAPH_FILE, Repository
from load_tests import models
from load_tests.soak.servers import SENTIMENT, Berth, Row, Send, berth, timed

_DRAIN_SECONDS = 3
_STALLED_CONNECTIONS = 1000


async def under_load(texts: list[str]) -> list[Row]:
    rows: list[Row] = []

    @asynccontextmanager
    async def during(fault: str, server: Berth) -> AsyncIterator[Row]:
        """Eight clients on each listener."""
        deck, outcomes, row, sending = cycle(texts), [], {"Then": ""}, True

        async def client(send: Send) -> None:
            while sending:
                outcomes.append(await timed(send(next(deck))))

        async with asyncio.TaskGroup() as group:
            for send in [*server.listeners.values()] * 8:
                group.create_task(client(send))
            await asyncio.sleep(1)
            yield row
            sending = False
        counts = Counter(status == 200 for status, _ in outcomes)
        p99 = np.percentile([seconds for _, seconds in outcomes], 99) * 1000
        figures = {"Answered": counts[True], "Failed": counts[False], "p99, ms": round(p99)}
        rows.append({"Fault": fault} | {key: str(n) for key, n in figures.items()} | row)

    with TemporaryDirectory(dir=models.WORKSPACE) as scratch:
        repository = Repository(Path(scratch))
        folder = repository.model_folder(SENTIMENT)
        shutil.copytree(models.REPOSITORY / SENTIMENT, folder, copy_function=os.link)
        flags = ["--read-timeout=3", f"--drain-delay={_DRAIN_SECONDS}"]
        async with berth(*flags, repository=repository.root) as server:
            async with during("None", server):
                await asyncio.sleep(4)
            async with during(
                f"{_STALLED_CONNECTIONS:,} clients stall in mid-request", server
            ) as row:
                row["Then"] = await _stall(server)
            async with during("An export is killed", server) as row:
                row["Then"] = await _kill_an_export(repository)
            async with during("A damaged version appears", server) as row:
                row["Then"] = await _damage(server, repository)
            async with during("SIGTERM", server) as row:
                os.kill(server.server.pid, signal.SIGTERM)
                # As a load balancer does, stop sending a while after readiness fails.
                await asyncio.sleep(_DRAIN_SECONDS - 0.5)
                readiness = await server.status("/health/ready")
            status = await asyncio.to_thread(server.server.process.wait, 60)
            rows[-1]["Then"] = f"Readiness gave {readiness}; exit status {status}"
    return rows


async def _stall(server: Berth) -> str:
    async def stall() -> bytes:
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", urlsplit(server.server.url).port
        )
        writer.write(b"POST /v1/classify HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
        reply = await reader.read()
        writer.close()
        return reply

    replies = await asyncio.wait_for(
        asyncio.gather(*(stall() for _ in range(_STALLED_CONNECTIONS))), 60
    )
    return f"{sum(reply.startswith(b'HTTP/1.1 408') for reply in replies):,} got 408"


async def _kill_an_export(repository: Repository) -> str:
    before = sorted(repository.root.rglob("*"))
    with TemporaryDirectory() as scratch:  # Killed, it cannot clear its own.
        export = await asyncio.create_subprocess_exec(
            *[sys.executable, "-m", "berth", "export", models.SOURCES["classification"]],
            *[f"--name={SENTIMENT}", f"--repo={repository.root}"],
            stderr=asyncio.subprocess.PIPE,
            env=os.environ | {"TMPDIR": scratch},
        )
        async for line in export.stderr:
            if b"checking" in line:
                export.kill()
        await export.wait()
    same = sorted(repository.root.rglob("*")) == before
    return f"The repository is {'unchanged' if same else 'CHANGED'}"


async def _damage(server: Berth, repository: Repository) -> str:
    newest = repository.versions(SENTIMENT)[-1]
    staged = repository.model_folder(SENTIMENT) / "staged"
    shutil.copytree(repository.version_folder(SENTIMENT, newest), staged, copy_function=os.link)
    (staged / GRAPH_FILE).unlink()
    (staged / GRAPH_FILE).write_text("not a graph")
    staged.rename(repository.version_folder(SENTIMENT, newest + 1))
    await asyncio.sleep(5)
    async with server.session.get("/v1/models") as reply:
        return f"/v1/models lists {len((await reply.json())['failed'])} as failed"
