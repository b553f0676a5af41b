"""Keeps the held-out rows apart from the training rows."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence

from berth.errors import BerthError
from berth.evaluation.entities import Marked
from berth.evaluation.examples import Example


def split(examples: Sequence[Example], share: float, seed: int) -> list[Example]:
    """The rows to hold out: about `share` of each label's, and never all of them."""
    by_subject = defaultdict(list)
    for example in examples:
        by_subject[subject(example)].append(example)
    groups = list(by_subject.values())
    random.Random(seed).shuffle(groups)
    groups.sort(key=lambda group: labels_of(group[0]))

    left = _tally(examples)
    held_out: list[Example] = []
    owed = 0.0
    for group in groups:
        owed += share * len(group)
        taken = _tally(group)
        is_due = owed >= len(group) / 2 or (not held_out and len(examples) * share < len(group))
        if is_due and all(left[label] > count for label, count in taken.items()):
            held_out += group
            owed -= len(group)
            left -= taken
    if not held_out:
        raise BerthError(
            "there are too few different texts, or too few of each label, to hold any out. "
            "Add rows, or give --held-out FILE."
        )
    return held_out


def without(examples: Sequence[Example], held_out: Sequence[Example]) -> list[Example]:
    subjects = set(map(subject, held_out))
    return [example for example in examples if subject(example) not in subjects]


def subject(example: Example) -> tuple[str, ...]:
    """What a model could memorize: a question's context, or else the texts in any order."""
    texts = [example.texts["context"]] if "context" in example.texts else example.texts.values()
    return tuple(sorted("".join(text.casefold().split()) for text in texts))


def labels_of(example: Example) -> list[str]:
    """The example's classes, or its kinds of entity. Empty for a task that has no labels."""
    gold = example.gold
    if isinstance(gold, Marked):
        return sorted({span.label for span in gold.entities})
    return [gold] if isinstance(gold, str) else sorted(gold) if isinstance(gold, frozenset) else []


def _tally(examples: Sequence[Example]) -> Counter[str | None]:
    """Counts the examples of each label. The key None counts all examples."""
    return Counter(label for example in examples for label in (None, *labels_of(example)))
