"""From each token's probabilities to words, and from tagged words to entities."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from berth.tasks.logits import Logits
from berth.tasks.tags import Tag
from berth.tokenization.tokenizer import Integers

Flags = NDArray[np.bool_]
Vote = Literal["first", "average", "max"]


@dataclass(frozen=True)
class Tagged:
    """Runs of tokens that follow each other without a gap, and a tag for each run."""

    firsts: Integers
    tags: Integers
    confidences: Logits


def tag_words(probabilities: Logits, starts_word: Flags, vote: Vote) -> Tagged:
    """Give each word one tag, from `[tokens, tags]` probabilities.

    `vote` says how a word's tokens are combined.
    """
    firsts = np.flatnonzero(starts_word)
    if vote == "average":
        scores = _means(probabilities, firsts)
    elif vote == "max":
        surest_first = np.lexsort((-probabilities.max(axis=1), np.cumsum(starts_word)))
        scores = probabilities[surest_first[firsts]]
    else:
        scores = probabilities[firsts]
    return Tagged(firsts, scores.argmax(axis=1), scores.max(axis=1))


def rival_scores(probabilities: Logits, starts_word: Flags, vote: Vote) -> Logits:
    """The `[words, tags]` scores that margins are taken from. `tag_words` picks the highest."""
    firsts = np.flatnonzero(starts_word)
    if vote == "average":
        return _means(probabilities, firsts)
    return np.maximum.reduceat(probabilities, firsts) if vote == "max" else probabilities[firsts]


def group_words(words: Tagged, tags: Sequence[Tag]) -> Tagged:
    """Join adjacent words into entities. Each entity keeps its first word's tag."""
    kinds = np.unique([tag.kind for tag in tags], return_inverse=True)[1][words.tags]
    opens, closes = np.array([(tag.opens, tag.closes) for tag in tags])[words.tags].T
    breaks = (kinds[1:] != kinds[:-1]) | opens[1:] | closes[:-1]
    firsts = np.flatnonzero([True, *breaks])
    confidences = _means(words.confidences[:, None], firsts)[:, 0]
    return Tagged(words.firsts[firsts], words.tags[firsts], confidences)


def _means(values: Logits, firsts: Integers) -> Logits:
    counts = np.diff(firsts, append=len(values))[:, None]
    means: Logits = np.add.reduceat(values, firsts, dtype=np.float64) / counts
    return means
