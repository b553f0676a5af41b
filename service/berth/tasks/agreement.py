"""Measures how often two models give the same answers, for each task.

The precision gate, `berth compare` and shadows all judge by these rules.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from berth.repository.manifest import Manifest
from berth.tasks import AnyTask, task_of_version
from berth.tasks.classification import Classification
from berth.tasks.decisions import decision
from berth.tasks.defaults import Options, resolve
from berth.tasks.embedding import Embedding, unit
from berth.tasks.entities import Entities
from berth.tasks.fill_mask import FillMask
from berth.tasks.late_interaction import best_matches
from berth.tasks.logits import Logits
from berth.tasks.multi_vector import MultiVectorEmbedding, token_vectors
from berth.tasks.question_answering import QuestionAnswering
from berth.tasks.regression import Regression
from berth.tasks.rerank import Rerank
from berth.tasks.sparse import SparseEmbedding, sparse_cosine
from berth.tasks.zero_shot import ZeroShot

Results = Sequence[Any]

_MOST_ANCHORS = 512
# MaxSim is quadratic in tokens, so it uses fewer anchor texts, each cut to a query's length.
_MOST_MAXSIM_ANCHORS, _ANCHOR_TOKENS = 64, 32
# Vectors with at least this cosine similarity can share an index.
_SAME_COSINE = 0.99


class Agreement:
    """The share of inputs that get the same answer. A subclass says what its task's answer is."""

    on = "answers"
    """What is compared, for a message."""
    minimum = 0.98
    """The agreement with fp32 that a reduced precision needs, unless the user gives another."""

    def __init__(self, our_labels: Sequence[str], their_labels: Sequence[str]) -> None:
        self.our_labels, self.their_labels = our_labels, their_labels

    def answers(self, result: Any) -> Iterable[object]:
        """The parts of a result that must be equal."""
        return [result]

    def share(self, expected: Results, actual: Results) -> float:
        """How far two models' results for the same inputs agree, from 0 to 1."""
        ours, theirs = ([a for r in side for a in self.answers(r)] for side in (expected, actual))
        return fmean(a == b for a, b in zip(ours, theirs, strict=True))

    def is_same(self, ours: Any, theirs: Any) -> bool:
        """Whether two versions agree on one input. The versions may have different labels."""
        return self.share([ours], [theirs]) == 1

    def why_weak(self, results: Results) -> str | None:
        """Why agreement on a sample with these results would prove little."""
        return None


class _Labels(Agreement):
    on = "labels"

    def answers(self, result: Any) -> Iterable[object]:
        return [decision(result, one_output=len(self.our_labels) == 1)]

    def is_same(self, ours: Any, theirs: Any) -> bool:
        # A result cannot show how many labels there are, since `top_k` cuts its scores.
        first, second = len(self.our_labels) == 1, len(self.their_labels) == 1
        return decision(ours, one_output=first) == decision(theirs, one_output=second)

    def why_weak(self, results: Results) -> str | None:
        all_as_first = self.share(results, [results[0]] * len(results)) == 1
        return "gives every row the same label" if all_as_first else None


class _RankOrder(Agreement):
    """The share of pairs of inputs that both models put in the same order."""

    on = "rank order"

    def share(self, expected: Results, actual: Results) -> float:
        scores = np.array([[result["score"] for result in side] for side in (expected, actual)])
        same = 0
        for index in range(1, len(expected)):
            ours, theirs = np.sign(scores[:, :index] - scores[:, [index]])
            same += int(np.count_nonzero(ours == theirs))
        return same / math.comb(len(expected), 2)

    def is_same(self, ours: Any, theirs: Any) -> bool:
        return math.isclose(ours["score"], theirs["score"], rel_tol=0.05, abs_tol=0.05)


class _AnswerSpans(Agreement):
    on, minimum = "spans", 0.95

    def answers(self, result: Any) -> Iterable[object]:
        return [[(answer["start"], answer["end"]) for answer in result["answers"][:1]]]


class _TopTokens(Agreement):
    on, minimum = "top tokens", 0.92

    def answers(self, result: Any) -> Iterable[object]:
        return [mask["candidates"][0]["token_id"] for mask in result["masks"]]


class _EntitySpans(Agreement):
    """The F1 of one model's entities against the other's."""

    on, minimum = "entities", 0.95

    def answers(self, result: Any) -> Iterable[object]:
        return [(entity["label"], entity["start"], entity["end"]) for entity in result["entities"]]

    def share(self, expected: Results, actual: Results) -> float:
        ours, theirs = (
            {(index, found) for index, result in enumerate(side) for found in self.answers(result)}
            for side in (expected, actual)
        )
        return 2 * len(ours & theirs) / (len(ours) + len(theirs)) if ours or theirs else 1.0

    def why_weak(self, results: Results) -> str | None:
        return None if any(result["entities"] for result in results) else "finds no entity"


class _NeighbourOrder(Agreement):
    """How often both models agree on which of two texts is nearer to a third."""

    on, minimum = "order of neighbours", 0.97

    def share(self, expected: Results, actual: Results) -> float:
        def nearer(results: Results) -> Logits:
            vectors = unit(np.array([result["embedding"] for result in results], np.float64))
            signs: Logits = np.sign(np.diff(vectors[:_MOST_ANCHORS] @ vectors.T))
            return signs

        return float(np.mean(nearer(expected) == nearer(actual)))

    def is_same(self, ours: Any, theirs: Any) -> bool:
        first, second = (unit(np.array(r["embedding"], np.float64)) for r in (ours, theirs))
        return first.shape == second.shape and bool(first @ second >= _SAME_COSINE)


class _SparseVectors(Agreement):
    """The share of texts whose two sparse vectors are nearly equal.

    Neighbour order is no use here: most texts share no term, so their similarities tie.
    """

    on, minimum = "vectors", 0.97

    def share(self, expected: Results, actual: Results) -> float:
        return fmean(map(self.is_same, expected, actual))

    def is_same(self, ours: Any, theirs: Any) -> bool:
        both_are_empty = not (len(ours["indices"]) or len(theirs["indices"]))
        return both_are_empty or sparse_cosine(ours, theirs) >= _SAME_COSINE

    def why_weak(self, results: Results) -> str | None:
        return None if any(len(result["indices"]) for result in results) else "gives no term"


class _MaxSimOrder(Agreement):
    """How often both models agree on which of two texts has the higher MaxSim with a third."""

    on, minimum = "order by MaxSim", 0.97

    def share(self, expected: Results, actual: Results) -> float:
        def higher(results: Results) -> Logits:
            texts = list(map(token_vectors, results))
            anchors = [text[:_ANCHOR_TOKENS] for text in texts if len(text)][:_MOST_MAXSIM_ANCHORS]
            starts, joined = np.cumsum([0, *map(len, anchors[:-1])]), np.concatenate(anchors)
            scores = [np.add.reduceat(best_matches(joined, text), starts) for text in texts]
            signs: Logits = np.sign(np.diff(scores, axis=0))
            return signs

        return float(np.mean(higher(expected) == higher(actual)))

    def is_same(self, ours: Any, theirs: Any) -> bool:
        first, second = (unit(token_vectors(result)) for result in (ours, theirs))
        if first.shape != second.shape:
            return False
        return bool(np.vdot(first, second) >= _SAME_COSINE * len(first))


_BY_TASK: dict[str, type[Agreement]] = {
    Classification.name: _Labels,
    ZeroShot.name: _Labels,
    Regression.name: _RankOrder,
    Rerank.name: _RankOrder,
    QuestionAnswering.name: _AnswerSpans,
    FillMask.name: _TopTokens,
    Entities.name: _EntitySpans,
    Embedding.name: _NeighbourOrder,
    SparseEmbedding.name: _SparseVectors,
    MultiVectorEmbedding.name: _MaxSimOrder,
}


def agreement_of(
    task: AnyTask, options: Options | None = None, other: Manifest | None = None
) -> Agreement:
    """The agreement rule for a task. Without a rule of its own, results must be equal.

    `options` are the request's, which may bring labels. `other` is the version that gave "their"
    results, if it is not the task's own.
    """

    def labels_of(manifest: Manifest) -> Sequence[str]:
        resolved = resolve(task_of_version(type(task), manifest), options or {}, manifest)
        return resolved.get("labels") or manifest.labels

    rule = _BY_TASK.get(task.name, Agreement)
    return rule(labels_of(task.manifest), labels_of(other or task.manifest))
