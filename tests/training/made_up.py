"""Rules that a tiny model learns in a second, in words that its vocabulary has."""

import random

FILLERS = ["the", "and", "was", "to", "it", "is", "at", "on", "new", "old", "every", "into"]
TOPICS = {"animal": "cat", "ship": "ferry", "weather": "rain"}
QUICK = {"learning_rate": 5e-3, "epochs": 1}


def filler(rng, count):
    return rng.choices(FILLERS, k=count)


def among_fillers(rng, words, count=4):
    all_words = [*words, *filler(rng, count)]
    return " ".join(rng.sample(all_words, len(all_words)))


def topic(rng):
    name = rng.choice(list(TOPICS))
    return {"text": among_fillers(rng, [TOPICS[name]]), "label": name}


def topics(rng):
    names = rng.sample(list(TOPICS), rng.randint(0, 2))
    return {"text": among_fillers(rng, [TOPICS[name] for name in names]), "labels": names}


def price(rng):
    """Far from zero, and told by the second text of a pair."""
    level, word = rng.choice(list(enumerate(TOPICS.values())))
    texts = {"text": among_fillers(rng, [], 2), "text_pair": among_fillers(rng, [word], 2)}
    return {**texts, "score": 50_000 + 10_000 * level}


def question(rng):
    """Several windows of 24 tokens, and one in four has no answer."""
    answers = ["blue boats"] if rng.random() < 0.75 else []
    return {"question": "where", "context": among_fillers(rng, answers, 30), "answers": answers}


def verse(rng):
    lines = rng.choices(["cat sat on the mat", "sky is blue", "the ferry left at dawn"], k=8)
    return {"text": " ".join(lines)}


def rows(make, count, seed=0):
    rng = random.Random(seed)
    return [make(rng) for _ in range(count)]
