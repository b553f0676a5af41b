"""Rules that a tiny model learns in a second, in words that its vocabulary has."""

import random
import re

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


def tagged(rng, count=4):
    """An animal of one word, and a place of two."""
    parts = [[("cat", "B-ANIMAL")], [("blue", "B-PLACE"), ("sky", "I-PLACE")]]
    parts = [*rng.choices(parts, k=rng.randint(0, 3)), *([(w, "O")] for w in filler(rng, count))]
    rng.shuffle(parts)
    words, tags = zip(*(pair for part in parts for pair in part), strict=True)
    return {"tokens": list(words), "ner_tags": list(tags)}


def marked(rng):
    """The same entities by their characters, in several windows of 24 tokens."""
    text = " ".join(tagged(rng, 30)["tokens"])
    kinds = {"cat": "ANIMAL", "blue sky": "PLACE"}
    spans = [[*match.span(), kinds[match[0]]] for match in re.finditer("cat|blue sky", text)]
    return {"text": text, "entities": spans}


def verse(rng):
    lines = rng.choices(["cat sat on the mat", "sky is blue", "the ferry left at dawn"], k=8)
    return {"text": " ".join(lines)}


def rows(make, count, seed=0):
    rng = random.Random(seed)
    return [make(rng) for _ in range(count)]
