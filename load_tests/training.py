"""`berth train` against a baseline: logistic regression, or transformers' own example.

    python -m load_tests.training [--file FILE] [--rows 200,600,2000]

With no FILE, which has `text` and `label`, the rows are made-up tickets. Both sides get the same
rows, of which Berth holds a tenth out, and are judged on others. The baseline and the metrics are
sentence-transformers' and scikit-learn's, and Berth's answers are the exported model's.

    python -m load_tests.training --run-ner run_ner.py --file TRAIN --test-file TEST --rows 2000

This trains an entity tagger twice at the same settings: with Berth, and with transformers'
examples/pytorch/token-classification/run_ner.py, which needs `datasets` and `evaluate`. The files
are Universal NER's, or others in CoNLL with `--columns`. seqeval scores both sides.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sentence_transformers import SentenceTransformer
from seqeval.metrics import f1_score as entity_f1
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score, make_scorer
from sklearn.model_selection import GridSearchCV

import berth
from berth.files.columns import Columns
from berth.files.reading import DataFile, read_rows
from load_tests.data import read_records
from load_tests.tickets import tickets

Rows = list[dict[str, str]]
Sentences = list[dict[str, list[str]]]

_GRID = {"C": [0.1, 1, 10, 100, 1000, 10_000], "class_weight": [None, "balanced"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path)
    parser.add_argument("--source", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rows", default="200,600,2000", help="the sizes to train on")
    parser.add_argument("--test-rows", type=int, default=1000)
    parser.add_argument("--skew", type=float, default=1, help="below 1, thins out the rarer labels")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--random-head", action="store_true", help="as berth train's flag")
    tagger = parser.add_argument_group("entity taggers")
    tagger.add_argument("--run-ner", type=Path, help="the path of transformers' script")
    tagger.add_argument("--test-file", type=Path)
    tagger.add_argument("--columns", default="2,3", help="of the words and of the tags, from 1")
    tagger.add_argument("--epochs", type=float, default=3)
    tagger.add_argument("--learning-rate", type=float, default=3e-4)
    arguments = parser.parse_args()
    if arguments.run_ner and not (arguments.file and arguments.test_file):
        parser.error("--run-ner needs --file and --test-file")
    (compare_taggers if arguments.run_ner else compare_classifiers)(arguments)


def compare_classifiers(arguments: argparse.Namespace) -> None:
    sizes, seed = [int(size) for size in arguments.rows.split(",")], arguments.seed
    needed = max(sizes) + arguments.test_rows
    rows = skewed(arguments.file, arguments.skew, seed) if arguments.file else tickets(needed, seed)
    if len(rows) < needed:
        raise SystemExit(f"{needed} different rows are needed, and there are {len(rows)}.")
    test, pool = rows[: arguments.test_rows], rows[arguments.test_rows : needed]
    print("Labels:", dict(Counter(row["label"] for row in rows[:needed]).most_common()))

    encoder = SentenceTransformer(arguments.source, device="cpu")  # A plain one pools by the mean.
    test_vectors, vectors = (
        encoder.encode([row["text"] for row in part], normalize_embeddings=True)
        for part in (test, pool)
    )
    right = [row["label"] for row in test]
    print("rows | baseline's accuracy, macro F1 | Berth's | kept | CPU seconds")
    for size in sizes:
        baseline = tuned_baseline(vectors[:size], [row["label"] for row in pool[:size]])
        started = time.process_time()
        found, report = train_and_predict(arguments, pool[:size], test)
        figures = (
            "{:.1%}, {:.1%}".format(*scores(right, answers))
            for answers in (baseline.predict(test_vectors), found)
        )
        seconds = round(time.process_time() - started)
        print(size, *figures, report.get("kept", "fine_tuned"), seconds, sep=" | ", flush=True)


def skewed(file: Path, skew: float, seed: int) -> Rows:
    """No text twice, in a random order. The n-th commonest label keeps `skew ** n` of its rows."""
    labelled = {" ".join(r["text"].lower().split()): r for r in read_records(file)}
    rows = [{"text": row["text"], "label": str(row["label"])} for row in labelled.values()]
    ranked = [label for label, _ in Counter(row["label"] for row in rows).most_common()]
    rng = random.Random(seed)
    rng.shuffle(rows)
    return [row for row in rows if rng.random() < skew ** ranked.index(row["label"])]


def tuned_baseline(vectors: Any, labels: list[str]) -> Any:
    both = make_scorer(lambda right, found: sum(scores(right, found)))
    return GridSearchCV(LogisticRegression(max_iter=1000), _GRID, scoring=both).fit(vectors, labels)


def train_and_predict(
    arguments: argparse.Namespace, rows: Rows, test: Rows
) -> tuple[list[str], dict[str, Any]]:
    with TemporaryDirectory() as scratch:
        repo = Path(scratch, "repo")
        report = berth.train(
            arguments.source,
            rows,
            task="classification",
            output=Path(scratch, "trained"),
            name="trained",
            repo=repo,
            seed=arguments.seed,
            random_head=arguments.random_head,
        )
        with berth.load("trained", repo=repo, threads=1) as model:
            return [result["label"] for result in model.predict([r["text"] for r in test])], report


def scores(right: Any, found: Any) -> tuple[float, float]:
    return accuracy_score(right, found), f1_score(right, found, average="macro", zero_division=0)


def compare_taggers(arguments: argparse.Namespace) -> None:
    test = sentences(arguments.test_file, arguments.columns)[: arguments.test_rows]
    # Berth would leave these out, and the example would not.
    seen = {" ".join(row["tokens"]).casefold() for row in test}
    pool = sentences(arguments.file, arguments.columns)
    pool = [row for row in pool if " ".join(row["tokens"]).casefold() not in seen]
    print("rows | test rows | run_ner.py's F1 | Berth's, exported | as berth train reports it")
    for size in map(int, arguments.rows.split(",")):
        rows = pool[:size]
        figures = (example_f1(arguments, rows, test), *tagger_f1(arguments, rows, test))
        print(len(rows), len(test), *(f"{f1:.2%}" for f1 in figures), sep=" | ", flush=True)


def sentences(file: Path, columns: str) -> Sentences:
    """In a random order that is the same for every seed."""
    given = dict(zip(("text", "label"), columns.split(","), strict=True))
    wanted = Columns([{"text": "tokens", "label": "ner_tags"}], given=given)
    found = [row.values for row in read_rows(DataFile(file, "conll"), wanted)]
    random.Random(0).shuffle(found)
    return [{"tokens": row["text"], "ner_tags": row["label"]} for row in found]


def example_f1(arguments: argparse.Namespace, rows: Sentences, test: Sentences) -> float:
    with TemporaryDirectory() as scratch:
        files = {f"{name}_file": Path(scratch, f"{name}.json") for name in ("train", "validation")}
        for path, part in zip(files.values(), (rows, test), strict=True):
            path.write_text("".join(json.dumps(row) + "\n" for row in part))
        flags = {
            **files,
            "model_name_or_path": arguments.source,
            "output_dir": Path(scratch, "trained"),
            "num_train_epochs": arguments.epochs,
            "learning_rate": arguments.learning_rate,
            "seed": arguments.seed,
            # Berth's defaults.
            "per_device_train_batch_size": 16,
            "warmup_steps": 0.1,
            "weight_decay": 0.01,
            "save_strategy": "no",
            "report_to": "none",
        }
        command = [sys.executable, arguments.run_ner, "--do_train", "--do_eval"]
        command += [f"--{name}={value}" for name, value in flags.items()]
        subprocess.run(command, check=True, stdout=sys.stderr)
        return float(json.loads(Path(scratch, "trained/eval_results.json").read_text())["eval_f1"])


def tagger_f1(
    arguments: argparse.Namespace, rows: Sentences, test: Sentences
) -> tuple[float, float]:
    """By seqeval on the exported model's entities, and as the run itself reports it."""
    with TemporaryDirectory() as scratch:
        repo = Path(scratch, "repo")
        report = berth.train(
            arguments.source,
            rows,
            held_out=test,
            task="token_classification",
            output=Path(scratch, "trained"),
            name="trained",
            repo=repo,
            seed=arguments.seed,
            epochs=arguments.epochs,
            learning_rate=arguments.learning_rate,
            batch_size=16,
        )
        with berth.load("trained", repo=repo, threads=1) as model:
            results = model.predict([" ".join(row["tokens"]) for row in test])
    found = [word_tags(row["tokens"], r["entities"]) for row, r in zip(test, results, strict=True)]
    return entity_f1([row["ner_tags"] for row in test], found), report["after"]["f1"]


def word_tags(words: list[str], entities: list[dict[str, Any]]) -> list[str]:
    """Each word gets the BIO tag of the first entity that touches it."""
    tags, start = [], 0
    for word in words:
        end = start + len(word)
        own = next((e for e in entities if e["start"] < end and e["end"] > start), None)
        tags.append(f"{'I' if own['start'] < start else 'B'}-{own['label']}" if own else "O")
        start = end + 1
    return tags


if __name__ == "__main__":
    main()
