"""Notices a file whose numbers stand for the model's labels in another order."""

import math
from collections import Counter
from typing import Any

from berth.errors import BerthError, clip
from berth.evaluation.examples import Scorer

# Another order must get this many times sqrt(rows) more rows right, to rule out chance.
_MARGIN = 3


def check_order(source: str, scorer: Scorer[Any]) -> None:
    """Refuse figures that rest on the model's order of labels, if another fits far better."""
    if not (scorer.labels.read_numbers and (confusion := scorer.confusion)):
        return
    matched: dict[str, str] = {}
    for (gold, found), _ in confusion.most_common():
        if gold not in matched and found not in matched.values():
            matched[gold] = found
    best = sum(confusion[pair] for pair in matched.items())
    as_read = sum(count for (gold, found), count in confusion.items() if gold == found)
    # A model that always gives one label would match the largest class, and so proves nothing.
    largest = Counter(gold for gold, _ in confusion.elements()).most_common(1)[0][1]
    if best > largest and best - as_read > _MARGIN * math.sqrt(confusion.total()):
        gold, found = next(pair for pair in matched.items() if pair[0] != pair[1])
        raise BerthError(
            f"{source} seems to number its labels in another order than the model: what was read "
            f"as {gold!r} is mostly answered {found!r}. Give the file's order with --label-names. "
            f"The model's order is {clip(','.join(scorer.labels.numbered), 300)}"
        )
