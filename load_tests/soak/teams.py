"""One API key's short requests, beside another key that floods the server."""

import asyncio
import secrets
import tempfile
from collections import Counter
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from load_tests.soak.servers import SENTIMENT, Berth, Row, berth, every, timed

_FLAGS = (f"--model={SENTIMENT}", "--max-queue-wait=2")
_FILLING_SECONDS = 4
_BESIDE_SECONDS = 12
_QUIET_PER_SECOND = 5


async def beside_a_flood(texts: list[str]) -> list[Row]:
    """Each flood is measured twice. The control sends the short requests with the flood's key."""
    long_text = " ".join(texts[:40])[:3000]
    floods: dict[str, tuple[float, Any]] = {  # Requests a second, and their inputs.
        "Single sentences": (600, texts[0]),
        "Lists of 100 sentences": (20, list(islice(cycle(texts), 100))),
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
            for name, (rate, inputs) in floods.items():
                for label, client in {"Its own": quiet, "The flood's": server}.items():
                    measured = await _during_flood(server, client, texts, rate, inputs)
                    rows.append({"Flood": name, "Key": label} | measured)
    return rows


async def _during_flood(
    server: Berth, client: Berth, texts: list[str], rate: float, inputs: Any
) -> Row:
    body = {"model": SENTIMENT, "inputs": inputs, "overflow": "truncate"}
    statuses: list[int] = []

    async def request() -> None:
        statuses.append(await server.status("/v1/classify", body))

    flood = asyncio.create_task(every(1 / rate, request))
    try:
        await asyncio.sleep(_FILLING_SECONDS)
        statuses.clear()
        return await _measure(server, client, texts, statuses)
    finally:
        flood.cancel()
        await asyncio.wait([flood])


async def _measure(server: Berth, client: Berth, texts: list[str], flood: list[int]) -> Row:
    """Sends short requests on a clock of their own, over HTTP and gRPC in turn."""
    before = await _batches(server)
    requests = []
    sends = zip(cycle(client.listeners.values()), cycle(texts))
    for send, text in islice(sends, _BESIDE_SECONDS * _QUIET_PER_SECOND):
        requests.append(asyncio.create_task(timed(send(text))))
        await asyncio.sleep(1 / _QUIET_PER_SECOND)
    flooded = Counter(flood)
    outcomes = await asyncio.gather(*requests)
    seconds, batches = await _batches(server) - before
    answered = [1000 * waited for status, waited in outcomes if status == 200]
    latency = np.percentile(answered, [50, 95, 100]) if answered else ()
    return {
        "Not answered": f"{len(outcomes) - len(answered)} of {len(outcomes)}",
        "p50 / p95 / most, ms": " / ".join(f"{ms:.0f}" for ms in latency),
        "Mean batch, ms": f"{1000 * seconds / batches:.0f}",
        "Flood answered/s": f"{flooded[200] / _BESIDE_SECONDS:.0f}",
        "Flood refused/s": f"{flooded[429] / _BESIDE_SECONDS:.0f}",
    }


async def _batches(server: Berth) -> Any:
    """The seconds that all batches have run, and their number."""
    return np.array([await server.metric(f"berth_inference_seconds_{n}") for n in ("sum", "count")])
