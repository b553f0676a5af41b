"""`berth train`'s defaults against logistic regression on the frozen encoder.

    python -m load_tests.training [--file FILE] [--rows 200,600,2000]

With no FILE, which has `text` and `label`, the rows are made-up tickets. Both sides get the same
rows, of which Berth holds a tenth out, and are judged on others. The baseline and the metrics are
sentence-transformers' and scikit-learn's, and Berth's answers are the exported model's.
"""

import argparse
import random
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score, make_scorer
from sklearn.model_selection import GridSearchCV

import berth
from load_tests.data import read_records
from load_tests.tickets import tickets

Rows = list[dict[str, str]]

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
    arguments = parser.parse_args()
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


if __name__ == "__main__":
    main()
