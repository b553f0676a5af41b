"""This tree against an earlier commit, each serving its own export, in interleaved rounds."""

import argparse
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from berth.tasks import TASKS
from load_tests import models, report
from load_tests.contenders import Contender
from load_tests.loads import make_loads, with_masks
from load_tests.race import race

# Both sides get the same length, so that they read the same tokens.
_LONG = ["--max-length=2048"]
_MODELS = {
    "distilbert": ("classification", models.SOURCES["classification"], []),
    "distilbert-int8": ("classification", models.SOURCES["classification"], ["--precision=int8"]),
    "answers-int8": (
        "question_answering",
        models.SOURCES["question_answering"],
        ["--precision=int8"],
    ),
    "deberta": ("classification", "cross-encoder/nli-deberta-v3-small", []),
    "modernbert": ("fill_mask", "answerdotai/ModernBERT-base", _LONG),
    "long-bert": ("classification", str(models.RANDOM / "long-bert"), _LONG),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--short", type=Path, help="JSON Lines with a sentence in `text`")
    parser.add_argument("--mixed", type=Path, help="JSON Lines with texts of all lengths in `text`")
    parser.add_argument("--questions", type=Path, help="JSON Lines with `question` and `context`")
    parser.add_argument("--requests", type=int, default=1000, help="the most in a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=list(_MODELS))
    arguments = parser.parse_args()
    trees = {f"At {arguments.commit}": _unpack(arguments.commit), "Berth": Path.cwd()}
    models.prepare_random()
    short, mixed, answers, *_ = make_loads(arguments.short, arguments.mixed, arguments.questions)
    for name in arguments.models:
        task, source, flags = _MODELS[name]
        entrants = []
        for label, tree in trees.items():
            berth = ["env", f"PYTHONPATH={tree / 'service'}", sys.executable, "-m", "berth"]
            repo = f"--repo={models.WORKSPACE / 'earlier' / tree.name}-repo"
            export = ["export", source, f"--name={name}", "--if-changed", repo, *flags]
            subprocess.run([*berth, *export], check=True)
            serve = [*berth, "serve", repo, f"--model={name}", "--grpc-port=0", "--http-port"]
            route = f"/v1/{TASKS[task].route}"
            entrants.append(Contender(label, serve, route=route, body=partial(_body, task)))
        for load in [answers] if task == "question_answering" else [short, mixed]:
            items = with_masks(load.items) if task == "fill_mask" else load.items
            load = replace(load.at_most(arguments.requests), items=items)
            report.print_load(f"{name}, {load.name}", race(load, entrants, arguments.rounds))


def _body(task: str, item: object) -> dict:
    """Asks both sides to truncate, which earlier commits do unasked."""
    cuts = "overflow" in TASKS[task].options()
    return {"inputs": item, "overflow": "truncate"} if cuts else {"inputs": item}


def _unpack(commit: str) -> Path:
    tree = (models.WORKSPACE / "earlier" / commit).absolute()
    tree.mkdir(parents=True, exist_ok=True)
    archive = subprocess.run(["git", "archive", commit], capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    if (tree / "setup.py").exists():  # The commit has kernels.
        subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "-i"], cwd=tree, check=True)
    return tree


if __name__ == "__main__":
    main()
