"""Fifty models on one server, under a memory budget."""

import asyncio
import os
import random
import shutil
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from load_tests import models
from load_tests.soak.servers import Berth, Row, berth, expect, timed

_NAME, _COPIES, _BUDGET = "minilm-fp32", 50, "1GB"
_CLIENTS, _REQUESTS = 16, 1500


async def within_a_budget(texts: list[str]) -> list[Row]:
    models.export_for_berth(models.MODELS["minilm"].source, _NAME, "--precision=fp32")
    names = [f"model-{number}" for number in range(_COPIES)]
    with TemporaryDirectory(dir=models.WORKSPACE) as root:
        for name in names:  # Linked, so the files are in the page cache. The server copies each.
            shutil.copytree(models.REPOSITORY / _NAME, Path(root, name), copy_function=os.link)
        return [
            await _measure(Path(root), names, texts, backend) for backend in ("auto", "onnxruntime")
        ]


async def _measure(root: Path, names: list[str], texts: list[str], backend: str) -> Row:
    rng = random.Random(0)
    async with berth(f"--max-memory={_BUDGET}", f"--backend={backend}", repository=root) as server:

        async def embed(name: str) -> tuple[int, float]:
            return await timed(
                server.status("/v1/embed", {"model": name, "inputs": rng.choice(texts)})
            )

        cold, threads = [], []
        for name in names:
            status, seconds = await embed(name)
            expect(status)
            cold.append(seconds)
            threads.append(psutil.Process(server.server.pid).num_threads())
        # Zipf's law: the first model gets 22% of the requests, and the last 0.4%.
        deck = iter(rng.choices(names, [1 / rank for rank in range(1, _COPIES + 1)], k=_REQUESTS))

        async def client() -> list[tuple[int, float]]:
            return [await embed(name) for name in deck]

        parts = await asyncio.gather(*(client() for _ in range(_CLIENTS)))
        statuses, seconds = zip(*(outcome for part in parts for outcome in part), strict=True)
        threads.append(psutil.Process(server.server.pid).num_threads())
        return {
            "Backend": backend,
            "Cold, s": f"{median(cold):.2f}, at most {max(cold):.2f}",
            "Failed": f"{sum(status != 200 for status in statuses)} of {len(statuses)}",
            "Loads": f"{await server.metric('berth_model_loads_total') - _COPIES:.0f}",
            "p50 and p99, s": ", ".join(f"{s:.2f}" for s in np.percentile(seconds, [50, 99])),
            "Peak, MB": f"{server.memory('VmHWM'):.0f}",
            "Threads after 1, 50, load": f"{threads[0]}, {threads[-2]}, {threads[-1]}",
            "Warm p99 beside loads, ms": await _beside_loads(server, names, texts),
        }


async def _beside_loads(server: Berth, names: list[str], texts: list[str]) -> str:
    """One client on a loaded model: alone, and while another asks for cold ones."""

    async def embed(name: str, text: str) -> float:
        status, seconds = await timed(server.status("/v1/embed", {"model": name, "inputs": text}))
        expect(status)
        return seconds * 1000

    async def load_others() -> None:
        for name in names[-20:]:
            await embed(name, texts[0])

    alone = [await embed(names[0], text) for text in texts[:300]]
    beside, loading = [], asyncio.create_task(load_others())
    while not loading.done():
        beside.append(await embed(names[0], texts[len(beside) % len(texts)]))
    return f"{np.percentile(beside, 99):.0f}, alone {np.percentile(alone, 99):.0f}"
