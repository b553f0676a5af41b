"""What is sent: items from the user's files, or made up from Berth's built-in sample."""

import random
import re
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Self

from berth.exporter.checks.sample import built_in_texts
from load_tests.data import read_records

_MADE_UP_ITEMS = 2000
_PASSAGES = 4
_DOCUMENT_CHARACTERS = 24_000
_HYPOTHESES = ["The reviewer liked the film.", "The film is bad.", "This is about the acting."]


@dataclass(frozen=True)
class Load:
    name: str
    model: str
    items: list[Any]
    """All different, in a seeded random order."""
    requests: dict[int, int]
    """For each number of clients, the requests in one round."""
    first_item: Any = None
    """What a server must answer to count as started, where the first item would take too long."""

    def at_most(self, requests: int) -> Self:
        """The same load, with no more than `requests` in a round."""
        return replace(self, requests={c: min(n, requests) for c, n in self.requests.items()})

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
    # A round takes the slower peers a few seconds. Three cover all of SST-2 dev.
    return [
        Load("short", "classification", short_texts, {1: 30, 32: 300}),
        Load("mixed", "classification", mixed_texts, {1: 15, 32: 133}),
        Load("answers", "question_answering", asked, {1: 7, 32: 48}),
        Load("masks", "fill_mask", _shuffled(masked), {1: 15, 32: 128}),
        Load("embeddings", "minilm", short_texts, {1: 50, 32: 600}),
        Load("rerank", "reranker", queries, {1: 5, 32: 40}),
        Load("deberta", "deberta", with_hypotheses(short_texts), {1: 15, 32: 128}),
        Load("modernbert", "modernbert", short_texts, {1: 11, 32: 80}),
        # A peer takes many seconds for each, so a round is one document for each of two cores.
        Load("documents", "documents", _documents(mixed_texts, rng), {1: 1, 32: 2}, short_texts[0]),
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


def _documents(texts: list[str], rng: random.Random) -> list[str]:
    """Texts of a little over 4,096 tokens, which every server truncates to that length."""
    return [" ".join(rng.sample(texts, len(texts)))[:_DOCUMENT_CHARACTERS] for _ in range(8)]


def _shuffled(items: list[Any]) -> list[Any]:
    distinct = list(dict.fromkeys(items))
    random.Random(0).shuffle(distinct)
    return distinct


def _mask_a_word(text: str, rng: random.Random) -> str:
    start, end = rng.choice([word.span() for word in re.finditer(r"\w+", text)] or [(0, 0)])
    return f"{text[:start]}[MASK]{text[end:]}"
