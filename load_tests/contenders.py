"""Who takes part: how each server is started, asked and understood."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from berth.backends.cores import usable_cores
from berth.tasks import TASKS
from load_tests.models import REPOSITORY, SOURCES, stock_graphs

INFINITY = Path(".venv-infinity/bin/infinity_emb")

_BERTH_ANSWER = {
    "classification": lambda result: result["label_id"],
    "question_answering": lambda result: result["answers"][0]["text"],
    "fill_mask": lambda result: result["masks"][0]["candidates"][0]["token_id"],
}


@dataclass(frozen=True)
class Contender:
    name: str
    command: list[str]
    """Takes a port as its last argument."""
    exact: bool = True
    route: str = "/predict"
    body: Callable[[Any], object] = lambda item: {"inputs": item}
    answer: Callable[[Any], object] = lambda reply: reply["answer"]

    @property
    def is_peer(self) -> bool:
        return not self.name.startswith("Berth")


def contenders(task: str) -> list[Contender]:
    """The first one's answers are the reference."""
    if task == "gateway":
        bare = Contender("bare FastAPI route", _peer("behind_fastapi", "bare"), exact=False)
        return [
            berth_serving("Berth, tiny model", "classification", "gateway-fp32", "--threads=1"),
            bare,
        ]
    cores, graphs = usable_cores(), stock_graphs(task)
    layouts = {
        f"1 run x {cores} threads": ["--runs=1", f"--threads={cores}"],
        f"{cores} runs x 1 thread": [f"--runs={cores}", "--threads=1"],
    }
    entries = [
        Contender(
            f"{name}, {layout}",
            _peer("behind_fastapi", "stock", f"--model={graph}", f"--task={task}", *flags),
            exact=graph == graphs.fp32,
        )
        for name, graph in (("stock ONNX", graphs.fp32), ("quantize_dynamic", graphs.int8))
        for layout, flags in layouts.items()
    ]
    # Beside the strongest peers in the running order, so that the machine drifts least between.
    entries[2:2] = [berth_serving(f"Berth {p}", task, f"{task}-{p}") for p in ("fp32", "int8")]
    lit = [f"--model={graphs.fp32}", f"--task={task}", f"--runs={cores}", "--batch-size=2"]
    entries.append(Contender("LitServe", _peer("behind_litserve", *lit)))
    if task != "question_answering":  # transformers has no pipeline for it.
        pipeline = ["behind_fastapi", "pipeline", f"--model={SOURCES[task]}", f"--task={task}"]
        entries += [
            Contender(f"pipeline, {layout}", _peer(*pipeline, *flags))
            for layout, flags in layouts.items()
        ]
    if task == "classification" and INFINITY.exists():
        entries.append(_infinity())
    if find_spec("openvino"):
        entries.append(
            berth_serving("Berth fp32, OpenVINO", task, f"{task}-fp32", "--backend=openvino")
        )
    return entries


def _peer(module: str, *flags: str) -> list[str]:
    return [sys.executable, "-m", f"load_tests.peers.{module}", *flags, "--port"]


def berth_serving(name: str, task: str, model: str, *flags: str) -> Contender:
    serve = [sys.executable, "-m", "berth", "serve", f"--repo={REPOSITORY}", f"--model={model}"]
    return Contender(
        name,
        [*serve, *flags, "--grpc-port=0", "--http-port"],
        exact=model.endswith("fp32"),
        route=f"/v1/{TASKS[task].route}",
        answer=lambda reply: _BERTH_ANSWER[task](reply["results"][0]),
    )


def _infinity() -> Contender:
    flags = ["--engine=torch", "--device=cpu", "--batch-size=4", "--no-bettertransformer"]
    quiet = [
        "--no-model-warmup",
        "--no-vector-disk-cache",
        "--log-level=warning",
        "--host=127.0.0.1",
    ]
    return Contender(
        "Infinity",
        [str(INFINITY), "v2", f"--model-id={SOURCES['classification']}", *flags, *quiet, "--port"],
        route="/classify",
        body=lambda text: {"input": [text]},
        answer=lambda reply: int(reply["data"][0][0]["label"] == "POSITIVE"),
    )
