"""Who takes part: how each server is started, asked and understood."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from berth.backends.cores import usable_cores
from berth.tasks import TASKS
from load_tests.loads import Load
from load_tests.models import LLAMA_CPP, MODELS, REPOSITORY, WORKSPACE, Model

INFINITY = Path(".venv-infinity/bin/infinity_emb")
LLAMA_SERVER = LLAMA_CPP / "build/bin/llama-server"
PRECISIONS = ("fp32", "int8")

_BATCH_TOKENS = 512
# For each library, its name in each precision.
_LIBRARIES = {
    "onnx": ("stock ONNX", "quantize_dynamic"),
    "fused": ("fused ONNX fp32", "fused ONNX int8"),
    "ctranslate2": ("CTranslate2 fp32", "CTranslate2 int8"),
    "openvino": ("OpenVINO fp32", "OpenVINO NNCF int8"),
    "fastembed": ("fastembed fp32", "fastembed int8"),
}
_BERTH_ANSWER = {
    "classification": lambda result: result["label_id"],
    "question_answering": lambda result: result["answers"][0]["text"],
    "fill_mask": lambda result: result["masks"][0]["candidates"][0]["token_id"],
    "embedding": lambda result: result["embedding"],
}


@dataclass(frozen=True)
class Contender:
    name: str
    command: list[str]
    """Takes a port as its last argument."""
    precision: str = "fp32"
    route: str = "/predict"
    body: Callable[[Any], object] = lambda item: {"inputs": item}
    answer: Callable[[Any], object] = lambda reply: reply["answer"]
    needs: str = ""
    """What must be made first: a peer's format, or a variant of Berth's export."""
    clients: int | None = None
    """The one number of clients that its layout is meant for, if it is not meant for all."""

    @property
    def is_peer(self) -> bool:
        return not self.name.startswith("Berth")

    def is_for(self, clients: int) -> bool:
        return self.clients in (None, clients)


def contenders(load: Load, everyone: bool = False) -> list[Contender]:
    """The first one's answers are the reference. `everyone` adds those that trail far behind."""
    if load.model == "gateway":
        tiny = berth_serving("Berth, tiny model", "classification", "gateway-fp32", "--threads=1")
        return [tiny, Contender("bare FastAPI route", _peer("behind_fastapi", "bare"))]
    model, entries = MODELS[load.model], []
    for precision in PRECISIONS:
        if precision == "fp32" and model.reads_documents:
            # Only as the reference: the fp32 peers would not fit in memory beside the others.
            entries += _berths(load, precision)
            continue
        onnx, *others = (_layouts(model, kind, precision) for kind in _libraries(model))
        # Berth runs amid its peers, so that the machine drifts least between them.
        entries += [*onnx, *_berths(load, precision), *(c for layouts in others for c in layouts)]
        entries += _llama_cpp(model, precision)
    if everyone or load.name == "short":
        entries += _trailing(model)
    return [replace(entry, clients=None) for entry in entries] if everyone else entries


def berth_serving(
    name: str, task: str, model: str, *flags: str, repository: Path = REPOSITORY
) -> Contender:
    serve = [sys.executable, "-m", "berth", "serve", f"--repo={repository}", f"--model={model}"]
    variant = model.rpartition("-")[2]
    # Every peer cuts a long text, so Berth must too, or it would do more work.
    options = {"overflow": "truncate"} if "overflow" in TASKS[task].options() else {}
    berth = Contender(
        name,
        [*serve, *flags, "--grpc-port=0", "--http-port"],
        precision="fp32" if variant == "fp32" else "int8",
        route=f"/v1/{TASKS[task].route}",
        body=lambda item: {"inputs": item, **options},
        answer=lambda reply: _BERTH_ANSWER[task](reply["results"][0]),
        needs=variant,
    )
    if task == "regression":
        return replace(
            berth, route="/v1/rerank", body=lambda item: item | options, answer=_relevance_scores
        )
    return berth


def _relevance_scores(reply: dict) -> list[float]:
    return [r["relevance_score"] for r in sorted(reply["results"], key=lambda r: r["index"])]


def _berths(load: Load, precision: str) -> list[Contender]:
    def serving(suffix: str, variant: str, *flags: str) -> Contender:
        name, task = f"Berth {precision}{suffix}", MODELS[load.model].task
        return berth_serving(name, task, f"{load.model}-{variant}", *flags)

    entries = [serving("", precision)]
    if precision == "int8" and load.name in ("short", "answers"):
        entries.append(serving(", recheck", "recheck"))
    if precision == "int8" and load.name == "short":
        entries.append(serving(", capture", precision, f"--capture={WORKSPACE / 'captured'}"))
    if load.name in ("short", "mixed", "answers"):
        entries.append(serving(", ONNX Runtime", precision, "--backend=onnxruntime"))
    return entries


def _libraries(model: Model) -> list[str]:
    # The optimizer and CTranslate2 know only BERT's attention.
    is_bert = model.name not in ("deberta", "modernbert", "documents")
    has = {
        "fused": is_bert and model.name != "minilm",  # fastembed's graph is a fused one.
        "ctranslate2": is_bert,
        "fastembed": model.name == "minilm",
    }
    return [kind for kind in _LIBRARIES if has.get(kind, True)]


def _layouts(model: Model, kind: str, precision: str) -> list[Contender]:
    """One run on all cores is for a lone client, and a run on each core is for many."""
    cores, needs = usable_cores(), f"{kind}-{precision}"
    name = _LIBRARIES[kind][PRECISIONS.index(precision)]
    reranks = model.task == "regression"

    def layout(runs: int, batch_tokens: int, clients: int | None) -> Contender:
        flags = [f"--model={model.name}", f"--folder={model.folder / needs}", *_spread(runs)]
        contender = Contender(
            f"{name}, {_layout_name(runs)}{', batched' * bool(batch_tokens)}",
            _peer("behind_fastapi", kind, *flags, f"--batch-tokens={batch_tokens}"),
            precision,
            needs=needs,
            clients=clients,
        )
        return replace(contender, route="/rerank", body=dict) if reranks else contender

    if model.reads_documents:  # One document is more than a batch.
        return [layout(cores, 0, 32), layout(1, 0, 1)]
    # A lone client's passages can be spread over the runs, or batched in one.
    entries = [layout(cores, 0, None), layout(1, 0, 1), layout(cores, _BATCH_TOKENS, 32)]
    if reranks:
        entries.append(layout(1, 4 * _BATCH_TOKENS, 1))
    return entries


def _spread(runs: int) -> list[str]:
    return [f"--runs={runs}", f"--threads={usable_cores() // runs}"]


def _layout_name(runs: int) -> str:
    return f"1 run x {usable_cores()} threads" if runs == 1 else f"{runs} runs x 1 thread"


def _peer(module: str, *flags: str) -> list[str]:
    return [sys.executable, "-m", f"load_tests.peers.{module}", *flags, "--port"]


def _llama_cpp(model: Model, precision: str) -> list[Contender]:
    """It takes part where its server has been built."""
    if model.name not in ("minilm", "documents") or not LLAMA_SERVER.exists():
        return []
    needs = f"gguf-{precision}"
    gguf = model.folder / needs / "model.gguf"
    if not model.reads_documents:
        return [replace(llama_server(gguf, precision, "mean"), needs=needs)]

    def truncated(text: str) -> dict:  # The server refuses a long text, and never cuts one.
        return {"input": [_tokenizer(model).encode(text).ids]}

    server = llama_server(gguf, precision, "mean", slots=1, batch_tokens=model.max_length + 256)
    return [replace(server, needs=needs, body=truncated)]


@cache
def _tokenizer(model: Model) -> Tokenizer:
    tokenizer = Tokenizer.from_pretrained(model.source)
    tokenizer.enable_truncation(model.max_length)
    return tokenizer


def llama_server(
    gguf: Path, precision: str, pooling: str, slots: int = 8, batch_tokens: int = _BATCH_TOKENS
) -> Contender:
    flags = ["--embeddings", "--pooling", pooling, "--threads", str(usable_cores())]
    batching = ["--parallel", str(slots), "--ctx-size", str(slots * batch_tokens)]
    batching += ["--batch-size", str(batch_tokens), "--ubatch-size", str(batch_tokens)]
    batching += ["--cache-ram", "0"]
    quiet = ["--offline", "--no-webui", "--log-disable", "--host", "127.0.0.1"]
    return Contender(
        f"llama.cpp {'f32' if precision == 'fp32' else 'Q8_0'}",
        [str(LLAMA_SERVER), "--model", str(gguf), *flags, *batching, *quiet, "--port"],
        precision,
        route="/v1/embeddings",
        body=lambda text: {"input": text},
        answer=lambda reply: reply["data"][0]["embedding"],
    )


def _trailing(model: Model) -> list[Contender]:
    cores, flag, entries = usable_cores(), f"--model={model.name}", []
    if model.task != "regression":
        lit = [flag, f"--folder={model.folder / 'onnx-fp32'}", f"--runs={cores}", "--batch-size=2"]
        entries.append(Contender("LitServe", _peer("behind_litserve", *lit), needs="onnx-fp32"))
    if model.name in ("classification", "fill_mask"):
        entries += [
            Contender(
                f"pipeline, {_layout_name(runs)}",
                _peer("behind_fastapi", "pipeline", flag, *_spread(runs)),
                clients=clients,
            )
            for runs, clients in ((1, 1), (cores, 32))
        ]
    if model.name == "classification" and INFINITY.exists():
        entries.append(_infinity(model))
    return entries


def _infinity(model: Model) -> Contender:
    flags = ["--engine=torch", "--device=cpu", "--batch-size=4", "--no-bettertransformer"]
    quiet = [
        "--no-model-warmup",
        "--no-vector-disk-cache",
        "--log-level=warning",
        "--host=127.0.0.1",
    ]
    return Contender(
        "Infinity",
        [str(INFINITY), "v2", f"--model-id={model.source}", *flags, *quiet, "--port"],
        route="/classify",
        body=lambda text: {"input": [text]},
        answer=lambda reply: int(reply["data"][0][0]["label"] == "POSITIVE"),
    )
