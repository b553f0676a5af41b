"""Closed-loop clients that send each item once."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

import aiohttp
import uvloop

from load_tests.processes import Server

_LIMIT_SECONDS = 600


@dataclass(frozen=True)
class Run:
    seconds: float
    latencies: list[float]
    replies: list[Any]

    @property
    def per_second(self) -> float:
        return len(self.replies) / self.seconds


def drive(server: Server, items: list[Any], clients: int) -> Run:
    """Any failed request ends the benchmark."""
    with server.awake():
        return uvloop.run(asyncio.wait_for(_drive(server, items, clients), _LIMIT_SECONDS))


async def _drive(server: Server, items: list[Any], clients: int) -> Run:
    waiting = iter(enumerate(items))
    latencies, replies = [0.0] * len(items), [None] * len(items)

    async def client(session: aiohttp.ClientSession) -> None:
        for index, item in waiting:
            sent = time.perf_counter()
            async with session.post(server.url, json=server.contender.body(item)) as response:
                replies[index] = await response.json()
            latencies[index] = time.perf_counter() - sent

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        begun = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(clients)))
        return Run(time.perf_counter() - begun, latencies, replies)
