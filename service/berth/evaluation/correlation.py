"""Pearson's and Spearman's correlation."""

from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from berth.errors import BerthError
from berth.evaluation.examples import Metrics, Scorer, Texts, named, texts_of
from berth.files.cells import Verdict, as_score, as_text, is_null, only
from berth.files.columns import PAIRS, text_layouts
from berth.files.rows import Cells, UnlabelledError
from berth.tasks.regression import Regression
from berth.tasks.sparse import sparse_cosine

_SCORE_COLUMNS = named("label", "label", "score", "similarity_score", "target")


class Scores(Scorer[float]):
    """Scores regression. Gold is a number."""

    layouts = (text_layouts(Regression.fields), _SCORE_COLUMNS)
    main_metric = "spearman"
    has_scores = True

    def values_in(self, cell: object) -> list[str]:
        score = only(cell.label if isinstance(cell, Verdict) else cell)
        return [] if _is_empty(score) else [as_text(score)]

    def read(self, values: Cells) -> tuple[Texts, float]:
        texts, score = texts_of(values), only(values["label"])
        if _is_empty(score):
            raise UnlabelledError("the score is empty")
        # One sum under a spreadsheet's rows would outweigh them all in Pearson's correlation.
        if "".join(texts.values()).strip().lower() in ("", "total", "total:", "grand total"):
            raise BerthError("the row is a total, or a score with no text. Remove it")
        return texts, as_score(score)

    def clear(self) -> None:
        self._numbers = array("d")

    def add(self, gold: float, result: Any) -> None:
        self._numbers.extend((gold, self._predicted(result)))

    def metrics(self) -> Metrics:
        gold, found = np.reshape(self._numbers, (-1, 2)).T
        return {"pearson": _pearson(gold, found), "spearman": _pearson(_ranks(gold), _ranks(found))}

    def _predicted(self, result: Any) -> float:
        return float(result["score"])


class Similarities(Scores):
    """Scores an embedder by cosine similarity. A result holds the embeddings of both texts."""

    layouts = (PAIRS, _SCORE_COLUMNS)

    def read(self, values: Cells) -> tuple[Texts, float]:
        if values["text_pair"] is None:
            raise BerthError("the text pair is null")
        return super().read(values)

    def inputs(self, texts: Texts) -> list[Any]:
        return list(texts.values())

    def task_results(self, result: Any) -> list[Any]:
        return list(result)

    def _predicted(self, result: Any) -> float:
        return cosine(*result)


def _is_empty(score: object) -> bool:
    return is_null(score) or not str(score).strip()


def cosine(*embedded: Any) -> float:
    if "indices" in embedded[0]:
        return sparse_cosine(*embedded)
    first, second = (np.array(result["embedding"]) for result in embedded)
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) or 1))


def _pearson(first: NDArray[Any], second: NDArray[Any]) -> float | None:
    """Pearson's correlation, or None if either side is constant."""
    if not (np.ptp(first) and np.ptp(second)):
        return None
    return float(np.corrcoef(first, second)[0, 1])


def _ranks(values: NDArray[Any]) -> NDArray[Any]:
    """Rank the values. Ties share the mean of their ranks."""
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - (sizes - 1) / 2)[group]
