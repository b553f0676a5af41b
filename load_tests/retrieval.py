"""Berth against each model's own library: a decoder embedder, ColBERT and GLiNER.

Run it on an idle Linux machine, after `make .venv/.bench .venv-gliner/.installed`.
"""

import argparse
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from berth.backends.cores import usable_cores
from load_tests import models, report, results
from load_tests.contenders import LLAMA_SERVER, PRECISIONS, Contender, berth_serving, llama_server
from load_tests.loads import Load, make_loads
from load_tests.peers.own_libraries import COLBERT, ENTITY_LABELS, FOLDER, entity_threshold
from load_tests.race import race

_GLINER_PYTHON = ".venv-gliner/bin/python"
_BATCH_CHARACTERS = 2048
# For each model: Berth's task, the source, the load that it gets, and its requests in a round.
_RACES = {
    "decoder": ("embedding", str(FOLDER / "decoder"), "short", {1: 10, 32: 96}),
    "colbert": ("regression", COLBERT, "rerank", {1: 2, 32: 12}),
    "gliner": ("token_classification", str(FOLDER / "gliner"), "short", {1: 10, 32: 96}),
}


def _peer(model: str, *arguments: str) -> list[str]:
    python = _GLINER_PYTHON if model == "gliner" else sys.executable
    return [python, "-m", "load_tests.peers.own_libraries", model, *arguments]


def _library(model: str, engine: str) -> list[Contender]:
    """One run on all cores is for a lone client, and a run on each core is for many."""
    name = "gliner" if model == "gliner" else "sentence-transformers"

    def layout(runs: int, batch: int, clients: int) -> Contender:
        flags = [f"--runs={runs}", f"--threads={usable_cores() // runs}", f"--batch={batch}"]
        return Contender(
            f"{name}, {engine}, {runs} at once{', batched' * bool(batch)}",
            _peer(model, f"--engine={engine}", *flags, "--port"),
            "int8" if engine.endswith("int8") else "fp32",
            clients=clients,
        )

    cores, many = usable_cores(), report.MANY
    # A rerank request is a batch already, and its passages are too long to gain from padding.
    return [layout(cores, _BATCH_CHARACTERS * (model != "colbert"), many), layout(1, 0, 1)]


def _berth(model: str, precision: str) -> Contender:
    task, source, *_ = _RACES[model]
    # Peers have no gate, and neither the random head nor a chat model was trained for this.
    ungated = ["--min-agreement=0"] * (precision == "int8" and model != "colbert")
    models.export_for_berth(source, f"{model}-{precision}", f"--precision={precision}", *ungated)
    berth = berth_serving(f"Berth {precision}", task, f"{model}-{precision}")
    if model != "gliner":
        return berth
    options = {"labels": ENTITY_LABELS, "threshold": entity_threshold()}
    return replace(berth, body=lambda text: {"inputs": text, **options}, answer=_entities)


def _entities(reply: Any) -> list[list[Any]]:
    return [[e["start"], e["end"], e["label"]] for e in reply["results"][0]["entities"]]


def _contenders(model: str) -> list[Contender]:
    """The first one's answers are the reference."""
    subprocess.run(_peer(model, "--prepare"), check=True)
    entrants = [_berth(model, precision) for precision in PRECISIONS]
    for engine in ("torch", "onnx-fp32", "onnx-int8"):
        entrants += _library(model, engine)
    if model == "decoder" and LLAMA_SERVER.exists():
        for precision, kind in zip(PRECISIONS, ("f32", "q8_0"), strict=True):
            if not (gguf := FOLDER / f"decoder-{kind}.gguf").exists():
                converter = [sys.executable, models.LLAMA_CPP / "convert_hf_to_gguf.py"]
                flags = [f"--outtype={kind}", f"--outfile={gguf}"]
                subprocess.run([*converter, FOLDER / "decoder", *flags], check=True)
            entrants.append(llama_server(gguf, precision, "last"))
    return entrants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", type=Path, help="JSON Lines with a sentence in `text`")
    parser.add_argument("--questions", type=Path, help="JSON Lines with `question` and `context`")
    parser.add_argument("--models", nargs="+", choices=_RACES, default=list(_RACES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prepare", action="store_true", help="make the models, and stop")
    arguments = parser.parse_args()
    loads = {load.name: load for load in make_loads(arguments.short, None, arguments.questions)}
    fields, standings = {model: _contenders(model) for model in arguments.models}, {}
    for model, entrants in {} if arguments.prepare else fields.items():
        task, _, kind, requests = _RACES[model]
        load = Load(model, model, loads[kind].items, requests)
        standings[model] = race(load, entrants, arguments.rounds, task=task)
        report.print_load(model, standings[model])
        results.save(models.WORKSPACE / "results", model, standings[model])
    report.print_summary(standings)


if __name__ == "__main__":
    main()
