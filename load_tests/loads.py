"""What is sent: items from the user's files, or made up from Berth's built-in sample."""

import random
import re
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from berth.exporter.checks.sample import built_in_texts
from load_tests.data import read_records

_MADE_UP_ITEMS = 2000
_PASSAGES = 4
_HYPOTHESES = ["The reviewer liked the film.", "The film is bad.", "This is about the acting."]


@dataclass(frozen=True)
class Load:
    name: str
    model: str
    items: list[Any]
    """All different, in a seeded random order."""
    requests: dict[int, int]
    """For each number of clients, the requests in one round."""

    def deal(self, rounds: int) -> list[dict[int, list[Any]]]:
        """Each round's items, by number of clients.

        Items come again, since a fast server ends a file in a second. No server caches answers.
        """
        decks = {clients: cycle(self.items) for clients in self.requests}
        return [
            {clients: list(islice(decks[clients], n)) for clients, n in self.requests.items()}
            for _ in range(rounds)
        ]


def make_loads(short: Path | None, mixed: Path | None, questions: Path | None) -> list[Load]:
    sample = built_in_texts()
    rng = random.Random(0)

    def texts(path: Path | None, sentence_counts: list[int]) -> list[str]:
        if path:
            return _shuffled([record["text"] for record in read_records(path)])
        counts = rng.choices(sentence_counts, k=_MADE_UP_ITEMS)
        return _shuffled([" ".join(rng.choices(sample["opinions"], k=count)) for count in counts])

    if questions:
        pairs = [(record["question"], record["context"]) for record in read_records(questions)]
    else:
        draws = (rng.sample(sample["passages"], 4) for _ in range(_MADE_UP_ITEMS))
        pairs = [
            (rng.choice(rng.choice(four)["questions"]), " ".join(part["text"] for part in four))
            for four in draws
        ]
    short_texts = texts(short, [1, 2, 2, 3])
    masked = [_mask_a_word(text, rng) for text in short_texts]
    asked = [{"question": question, "context": context} for question, context in _shuffled(pairs)]
    mixed_texts = texts(mixed, [2] * 16 + [10] * 3 + [60])
    queries = _with_passages(_shuffled(pairs), rng)
    # Three rounds with 32 clients cover all of SST-2 dev, and 500 questions.
    return [
        Load("short", "classification", short_texts, {1: 60, 32: 872}),
        Load("mixed", "classification", mixed_texts, {1: 25, 32: 200}),
        Load("answers", "question_answering", asked, {1: 10, 32: 167}),
        Load("masks", "fill_mask", _shuffled(masked), {1: 20, 32: 160}),
        Load("embeddings", "minilm", short_texts, {1: 80, 32: 872}),
        Load("rerank", "reranker", queries, {1: 8, 32: 64}),
        Load("deberta", "deberta", with_hypotheses(short_texts), {1: 20, 32: 200}),
        Load("modernbert", "modernbert", short_texts, {1: 15, 32: 128}),
        Load("gateway", "gateway", short_texts, {32: 6000}),
    ]


def with_masks(texts: list[str]) -> list[str]:
    rng = random.Random(0)
    return [_mask_a_word(text, rng) for text in texts]


def with_hypotheses(texts: list[str]) -> list[dict[str, str]]:
    rng = random.Random(0)
    return [{"text": text, "text_pair": rng.choice(_HYPOTHESES)} for text in texts]


def _with_passages(pairs: list[tuple[str, str]], rng: random.Random) -> list[dict[str, Any]]:
    """Each question with its own context, among others."""
    contexts = _shuffled([context for _, context in pairs])
    items = []
    for question, own in pairs:
        others = [context for context in rng.sample(contexts, _PASSAGES) if context != own]
        documents = [own, *others[: _PASSAGES - 1]]
        rng.shuffle(documents)
        items.append({"query": question, "documents": documents})
    return items


def _shuffled(items: list[Any]) -> list[Any]:
    distinct = list(dict.fromkeys(items))
    random.Random(0).shuffle(distinct)
    return distinct


def _mask_a_word(text: str, rng: random.Random) -> str:
    start, end = rng.choice([word.span() for word in re.finditer(r"\w+", text)] or [(0, 0)])
    return f"{text[:start]}[MASK]{text[end:]}"
