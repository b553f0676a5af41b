"""A Berth server to torment, and a client for each of its listeners."""

import re
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import aiohttp
import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from load_tests import models
from load_tests.contenders import Contender
from load_tests.processes import Server, free_port, started

SENTIMENT, ANSWERS = "classification-fp32", "question_answering-fp32"

_GRPC_OUTCOMES = {grpc.StatusCode.RESOURCE_EXHAUSTED: 429, grpc.StatusCode.UNAVAILABLE: 503}
NO_REPLY = 0

Row = dict[str, str]
Send = Callable[[str], Awaitable[int]]
"""Classifies one text, and gives the HTTP status or its gRPC counterpart."""


def prepare() -> None:
    for task in ("classification", "question_answering"):
        models.export_for_berth(models.SOURCES[task], f"{task}-fp32", "--precision=fp32")
    models.prepare_tiny()


@dataclass
class Berth:
    server: Server
    session: aiohttp.ClientSession
    stub: Any
    headers: dict[str, str] = field(default_factory=dict)

    def with_key(self, key: str) -> "Berth":
        return replace(self, headers=_bearer(key))

    @property
    def listeners(self) -> dict[str, Send]:
        return {"HTTP": self._over_http, "gRPC": self._over_grpc}

    async def status(self, path: str, body: bytes | dict[str, Any] | None = None) -> int:
        content = {"data" if isinstance(body, bytes) else "json": body, "headers": self.headers}
        try:
            async with self.session.request("POST" if body else "GET", path, **content) as reply:
                await reply.read()
                return reply.status
        except aiohttp.ClientError:
            return NO_REPLY

    async def metric(self, name: str, label: str = "") -> float:
        async with self.session.get("/metrics", headers=self.headers) as reply:
            lines = (await reply.text()).splitlines()
        return sum(float(s.split()[-1]) for s in lines if s.startswith(name) and label in s)

    def memory(self, field: str = "VmRSS") -> float:
        """In MB. `VmHWM` is the peak since `forget_peak`."""
        status = Path(f"/proc/{self.server.pid}/status").read_text()
        return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024 / 1e6

    def forget_peak(self) -> None:
        Path(f"/proc/{self.server.pid}/clear_refs").write_text("5")

    async def _over_http(self, text: str) -> int:
        return await self.status("/v1/classify", {"model": SENTIMENT, "inputs": text})

    async def _over_grpc(self, text: str) -> int:
        tensor = {"name": "text", "datatype": "BYTES", "shape": [1]}
        tensor["contents"] = {"bytes_contents": [text.encode()]}
        try:
            await self.stub.ModelInfer(
                service_pb2.ModelInferRequest(model_name=SENTIMENT, inputs=[tensor]),
                metadata=tuple(self.headers.items()),
            )
        except grpc.aio.AioRpcError as error:
            return _GRPC_OUTCOMES.get(error.code(), 500)
        return 200


@asynccontextmanager
async def berth(
    *flags: str, repository: Path = models.REPOSITORY, cores: set[int] | None = None, key: str = ""
) -> AsyncIterator[Berth]:
    grpc_port = free_port()
    command = [sys.executable, "-m", "berth", "serve", f"--repo={repository}", *flags]
    command += [f"--grpc-port={grpc_port}", "--http-port"]
    ready = Contender("Berth soak", command, route="/v2/repository/index", body=lambda _: {})
    with started(ready, None, cores, _bearer(key)) as server, server.awake():
        async with (
            aiohttp.ClientSession(
                server.url.removesuffix(ready.route), connector=aiohttp.TCPConnector(limit=0)
            ) as session,
            grpc.aio.insecure_channel(
                f"127.0.0.1:{grpc_port}", [("grpc.enable_http_proxy", 0)]
            ) as channel,
        ):
            yield Berth(
                server, session, service_pb2_grpc.GRPCInferenceServiceStub(channel), _bearer(key)
            )


def _bearer(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


async def timed(call: Awaitable[int]) -> tuple[int, float]:
    started_at = time.perf_counter()
    return await call, time.perf_counter() - started_at


def expect(status: int, wanted: int = 200) -> None:
    if status != wanted:
        raise SystemExit(f"A request got {status} in place of {wanted}.")
