"""The parts of the benchmark. Each prints a table, and can run alone."""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

import torch

from berth.backends.cores import usable_cores
from berth.repository.triton_config import GPU_BATCH_TOKENS
from load_tests.contenders import berth_serving
from load_tests.driver import drive
from load_tests.gpu import runtimes
from load_tests.gpu.runtimes import Run, berth_run, largest_error, loaded, transformers_run
from load_tests.gpu.trial import BATCH_ROWS, Trial, name_of
from load_tests.processes import started
from load_tests.report import print_table, spread

_BASELINES = ("transformers", "torch.compile")


def parity(trial: Trial, family: str) -> None:
    """fp32 within 1e-4 of transformers' fp32, and fp16 within thrice the error of its fp16."""
    table, faults = [], []
    with ExitStack() as stack:
        models = {
            (backend, precision): loaded(trial, stack, family, precision, backend)
            for backend in runtimes.backends(trial)
            for precision in ("fp32", "fp16")
        }
        rows = list(map(models["torch", "fp32"].tensorizer.numberize, trial.texts(48)))
        exact, half = (
            transformers_run(trial, trial.original(family, dtype))(rows)
            for dtype in (torch.float32, torch.float16)
        )
        limits = {"fp32": 1e-4, "fp16": 3 * largest_error(half, exact)}
        for (backend, precision), model in models.items():
            run, limit = berth_run(model), limits[precision]
            together = largest_error(run(rows), exact)
            alone = largest_error([run([row])[0] for row in rows], exact)
            table.append({"Backend": backend, "Precision": precision, "Limit": f"{limit:.1e}"})
            table[-1] |= {"Error in a batch": f"{together:.1e}", "Error alone": f"{alone:.1e}"}
            if not (together <= limit and alone <= limit):
                faults.append(f"{backend} in {precision}")
    print_table(f"{family}: parity", table)
    if faults:
        raise SystemExit(f"{family} is wrong on {', '.join(faults)}.")


def engine(trial: Trial, family: str) -> None:
    with ExitStack() as stack:
        models = {
            name: loaded(trial, stack, family, "fp16", name) for name in runtimes.backends(trial)
        }
        runs: dict[str, Run] = {f"Berth, {name}": berth_run(m) for name, m in models.items()}
        original = trial.original(family, torch.float16)
        # Inductor takes a minute on a CPU, for a figure that a tiny run does not need.
        compiled = torch.compile(
            original, dynamic=True, backend="eager" if trial.is_tiny else "inductor"
        )
        for name, model in zip(_BASELINES, (original, compiled), strict=True):
            runs[name] = transformers_run(trial, model)
        numberize = models["torch"].tensorizer.numberize
        rows, short = list(map(numberize, trial.texts(4000))), [numberize("abcd " * 23)]
        batches = runtimes.batches_of(rows, BATCH_ROWS, GPU_BATCH_TOKENS)
        tokens, repeats = sum(map(len, rows)), 2 if trial.is_tiny else 50
        rates: dict[str, list[float]] = {name: [] for name in runs}
        latencies: dict[str, list[float]] = {name: [] for name in runs}
        threads = stack.enter_context(ThreadPoolExecutor(2))  # As a server keeps two in flight.
        for number in range(trial.rounds + 1):
            for name, run in list(runs.items())[:: -1 if number % 2 else 1]:
                # The first round compiles, on one thread, and is not counted.
                seconds = _timed(_run_all, threads.map if number else map, run, batches)
                alone = [_timed(run, short) for _ in range(repeats)]
                if number:
                    rates[name].append(tokens / seconds)
                    latencies[name].append(median(alone) * 1000)
    best = max((rates[name] for name in _BASELINES), key=median)
    most = _ceiling(trial) / _operations_per_token(original)
    table = []
    for name, own in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(own, best, strict=True)]
        table.append(
            {
                "Runtime": name,
                "Tokens/s": f"{median(own):,.0f}",
                "Over the best baseline": spread(ratios),
                "Of the matmul ceiling": f"{median(own) / most:.0%}",
                "25 tokens alone, ms": f"{median(latencies[name]):.2f}",
            }
        )
    print_table(f"{family}: the engine, in fp16", table)


def http(trial: Trial, family: str) -> None:
    texts, table = trial.texts(256), []
    for workers in [2] if trial.is_tiny else sorted({1, max(1, min(8, usable_cores() // 2))}):
        flags = ["--backend=torch", f"--device={trial.device}"]
        flags += [f"--workers={workers}", f"--max-batch-size={BATCH_ROWS}"]
        entrant = berth_serving(
            family, "classification", name_of(family, "fp16"), *flags, repository=trial.repository
        )
        clients = 2 if trial.is_tiny else 6 * workers
        with started(entrant, texts[:1]) as server:
            requests = [texts] * (clients if trial.is_tiny else 5 * clients)
            runs = [drive(server, requests, clients) for _ in range(trial.rounds + 1)][1:]
        rates = [sum(r["usage"]["tokens"] for r in run.replies) / run.seconds for run in runs]
        table.append(
            {"Workers": str(workers), "Clients": str(clients), "Tokens/s": spread(rates, ",.0f")}
        )
    print_table(f"{family}: HTTP, in requests of {len(texts)} texts", table)


def _run_all(mapping: Callable[..., Iterable[object]], run: Run, batches: object) -> None:
    list(mapping(run, batches))


def _timed(function: Callable[..., object], *arguments: object) -> float:
    begun = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - begun


def _ceiling(trial: Trial) -> float:
    """Operations a second in one large fp16 matmul."""
    size, repeats = (64, 2) if trial.is_tiny else (8192, 50)
    a, b = torch.randn(2, size, size, dtype=torch.float16, device=trial.device)

    def multiply() -> None:
        for _ in range(repeats):
            product = a @ b
        product[0, 0].item()  # Waits for the device.

    return repeats * 2 * size**3 / min(_timed(multiply) for _ in range(3))


def _operations_per_token(model: torch.nn.Module) -> int:
    """In the layers' matmuls with weights, the last layer's included."""
    weights = (p for name, p in model.named_parameters() if ".layer" in name and p.ndim == 2)
    return 2 * sum(math.prod(weight.shape) for weight in weights)
