"""How often an answer is found deep in a long context: python -m load_tests.accuracy FILE ...

FILE has `question`, `context` and a list of `answers`. For all other scores, use `berth evaluate`.
"""

import argparse
import random
from pathlib import Path
from statistics import mean

import berth
from berth.evaluation.answers import answer_f1
from berth.files.rows import Cells
from load_tests.data import read_records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--repo", default="model_repo")
    parser.add_argument("--rows", type=int, default=100, help="score only the first rows")
    parser.add_argument(
        "--after-words", type=int, default=3000, help="words of others before each context"
    )
    arguments = parser.parse_args()
    everything = read_records(arguments.file)
    records = everything[: arguments.rows]
    questions = [
        {"question": record["question"], "context": bury(record, everything, arguments.after_words)}
        for record in records
    ]
    with berth.load(arguments.model, repo=arguments.repo, task="question_answering") as model:
        found = [result["answers"][0]["text"] for result in model.predict(questions)]
    right = [
        any(answer_f1(text, answer) >= 0.5 for answer in record["answers"])
        for text, record in zip(found, records, strict=True)
    ]
    print(f"{len(records)} rows: F1 of 0.5 or more {mean(right):.1%}")


def bury(record: Cells, everything: list[Cells], words: int) -> str:
    """The record's context, after `words` words of other paragraphs in a seeded random order."""
    others = sorted({other["context"] for other in everything} - {record["context"]})
    random.Random(record["question"]).shuffle(others)
    return " ".join([*" ".join(others).split()[:words], record["context"]])


if __name__ == "__main__":
    main()
