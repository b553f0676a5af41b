"""One API key's short requests, beside another key that floods the server."""

import asyncio
import random
import secrets
import tempfile
import time
from collections import Counter
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from load_tests.soak.servers import SENTIMENT, Berth, Row, berth, timed

_FLAGS = (f"--model={SENTIMENT}", "--max-queue-wait=1")
_FILLING_SECONDS = 3
_BESIDE_SECONDS = 20


async def beside_a_flood(texts: list[str]) -> list[Row]:
    """Each flood is measured twice. The control sends the short requests with the flood's key."""
    long_text = " ".join(texts[:40])[:3000]
    floods: dict[str, tuple[int, Any]] = {  # The number of clients, and their inputs.
        "Single sentences": (400, texts[0]),
        "Lists of 100 sentences": (30, list(islice(cycle(texts), 100))),
        "Texts of 512 tokens": (100, long_text),
    }
    flood_key, quiet_key = secrets.token_hex(16), secrets.token_hex(16)
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "keys")).write_text(
            f"flood {flood_key}\nquiet {quiet_key} {SENTIMENT}"
        )
        async with berth(*_FLAGS, f"--api-key-file={file}", key=flood_key) as server:
            quiet = server.with_key(quiet_key)
            rows = [{"Flood": "None", "Key": "Its own"} | await _measure(server, quiet, texts, [])]
            for name, (clients, inputs) in floods.items():
                for label, sender in {"Its own": quiet, "The flood's": server}.items():
                    measured = await _during_flood(server, sender, texts, clients, inputs)
                    rows.append({"Flood": name, "Key": label} | measured)
    return rows


async def _during_flood(
    server: Berth, sender: Berth, texts: list[str], clients: int, inputs: Any
) -> Row:
    body = {"model": SENTIMENT, "inputs": inputs, "overflow": "truncate"}
    statuses: list[int] = []

    async def client() -> None:
        while True:
            await asyncio.sleep(random.uniform(0, 2))  # `Retry-After` is about a second.
            while (status := await server.status("/v1/classify", body)) == 200:
                statuses.append(status)
            statuses.append(status)

    flood = [asyncio.create_task(client()) for _ in range(clients)]
    try:
        await asyncio.sleep(_FILLING_SECONDS)
        statuses.clear()
        return await _measure(server, sender, texts, statuses)
    finally:
        for task in flood:
            task.cancel()
        await asyncio.wait(flood)


async def _measure(server: Berth, sender: Berth, texts: list[str], flood: list[int]) -> Row:
    """Sends short requests one at a time, over HTTP and gRPC in turn."""
    before = await _batches(server)
    outcomes, end = [], time.perf_counter() + _BESIDE_SECONDS
    sends = zip(cycle(sender.listeners.values()), cycle(texts))
    while time.perf_counter() < end:
        send, text = next(sends)
        outcomes.append(await timed(send(text)))
        await asyncio.sleep(random.uniform(0, 0.3))  # To meet batches at every stage.
    flooded = Counter(flood)
    seconds, batches = await _batches(server) - before
    answered = [1000 * waited for status, waited in outcomes if status == 200]
    latency = np.percentile(answered, [50, 95, 100]) if answered else ()
    return {
        "Not answered": f"{len(outcomes) - len(answered)} of {len(outcomes)}",
        "p50 / p95 / most, ms": " / ".join(f"{ms:.0f}" for ms in latency),
        "Mean batch, ms": f"{1000 * seconds / batches:.0f}",
        "Flood answered / refused": f"{flooded[200]} / {flooded[429]}",
    }


async def _batches(server: Berth) -> Any:
    """The seconds that all batches have run, and their number."""
    return np.array([await server.metric(f"berth_inference_seconds_{n}") for n in ("sum", "count")])
