"""Berth on one GPU: parity, then speed against transformers. It needs no network."""

import argparse
import time
from pathlib import Path

import berth  # noqa: F401  Turns telemetry off before any library is imported.

# isort: split
import torch

from load_tests.gpu import parts, runtimes
from load_tests.gpu.trial import CONFIGS, Trial
from load_tests.models import WORKSPACE

_PARTS = {part.__name__: part for part in (parts.parity, parts.engine, parts.http)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    add("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    add("--device", default="cuda")
    add("--rounds", type=int, default=3)
    add("--tiny", action="store_true", help="tiny models and loads, to try the benchmark itself")
    add("--folder", type=Path, default=WORKSPACE / "gpu", help="keeps the models between runs")
    given = parser.parse_args()
    if given.device != "cpu" and not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU. To try the benchmark itself: --device cpu --tiny")
    folder = given.folder / ("tiny" if given.tiny else "base")
    trial, begun = Trial(folder, given.device, given.tiny, given.rounds), time.time()
    device = "the CPU" if given.device == "cpu" else torch.cuda.get_device_name(given.device)
    print(f"On {device}, with torch {torch.__version__}.", flush=True)
    WORKSPACE.mkdir(parents=True, exist_ok=True)
    precisions = ["fp16", "fp32"] if "parity" in given.parts else ["fp16"]
    targets = set(runtimes.backends(trial).values())
    trial.export([(m, p, t) for m in given.models for p in precisions for t in targets])
    for family in given.models:
        # There is time to compile and to serve only the first.
        is_first = family == given.models[0]
        for name in given.parts if is_first else [p for p in given.parts if p != "http"]:
            options = {"compiling": is_first} if name == "engine" else {}
            with trial.surviving(f"{family}: {name}"):
                _PARTS[name](trial, family, **options)
            print(f"\n{time.time() - begun:.0f} s so far.", flush=True)
    if trial.faults:
        raise SystemExit(f"Failed: {'; '.join(trial.faults)}.")


if __name__ == "__main__":
    main()
