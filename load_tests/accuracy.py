"""Scores a running server on labelled data: python -m load_tests.accuracy FILE --model NAME

Rows with `text` and `label` give accuracy. Rows with `question`, `context` and `answers` give
SQuAD's exact match and F1.
"""

import argparse
import random
import re
import string
from collections import Counter
from pathlib import Path
from statistics import mean

import httpx

from load_tests.data import Record, read_records

_INPUTS_PER_REQUEST = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--rows", type=int, help="score only the first rows")
    parser.add_argument(
        "--after-words", type=int, default=0, help="put this many words of others before a context"
    )
    arguments = parser.parse_args()
    everything = read_records(arguments.file)
    records = everything[: arguments.rows]

    def ask(route: str, inputs: list[object]) -> list[Record]:
        results = []
        for start in range(0, len(inputs), _INPUTS_PER_REQUEST):
            body = {"model": arguments.model, "inputs": inputs[start : start + _INPUTS_PER_REQUEST]}
            reply = httpx.post(f"http://127.0.0.1:{arguments.port}{route}", json=body, timeout=600)
            results += reply.raise_for_status().json()["results"]
        return results

    if "question" not in records[0]:
        results = ask("/v1/classify", [record["text"] for record in records])
        right = [a["label_id"] == b["label"] for a, b in zip(results, records, strict=True)]
        print(f"{len(records)} rows: accuracy {mean(right):.2%}")
        return

    questions = [
        {"question": record["question"], "context": bury(record, everything, arguments.after_words)}
        for record in records
    ]
    pairs = [
        (_words(result["answers"][0]["text"]), [_words(answer) for answer in record["answers"]])
        for result, record in zip(ask("/v1/answer", questions), records, strict=True)
    ]
    f1s = [max(_f1(found, answer) for answer in answers) for found, answers in pairs]
    print(
        f"{len(records)} rows: EM {100 * mean(found in answers for found, answers in pairs):.2f}, "
        f"F1 {100 * mean(f1s):.2f}, F1 of 0.5 or more {mean(f1 >= 0.5 for f1 in f1s):.1%}"
    )


def bury(record: Record, everything: list[Record], words: int) -> str:
    """The record's context, after `words` words of other paragraphs in a seeded random order."""
    if not words:
        return record["context"]
    others = sorted({other["context"] for other in everything} - {record["context"]})
    random.Random(record["question"]).shuffle(others)
    return " ".join([*" ".join(others).split()[:words], record["context"]])


def _words(answer: str) -> list[str]:
    """SQuAD's normal form: no case, punctuation or articles."""
    plain = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", plain).split()


def _f1(found: list[str], answer: list[str]) -> float:
    shared = (Counter(found) & Counter(answer)).total()
    return 2 * shared / (len(found) + len(answer)) if shared else 0.0


if __name__ == "__main__":
    main()
