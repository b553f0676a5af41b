"""Scores a multi-vector model on pairs of a query and a document."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import tee
from typing import Any

from berth.errors import BerthError, InvalidRequestError, within_field
from berth.evaluation.correlation import Similarities
from berth.evaluation.examples import Example
from berth.library.runner import Options, Runner
from berth.tasks.late_interaction import best_matches
from berth.tasks.multi_vector import token_vectors

COMPACT = {"encoding_format": "base64"}
"""Ask for base64, since token vectors kept as lists would take six times the memory."""


class MaxSimScores(Similarities):
    """Scores by MaxSim. A result holds the text's query vectors and its pair's document vectors."""

    def results(
        self, runner: Runner, examples: Iterable[Example], options: Options
    ) -> Iterator[tuple[Example, Any]]:
        if "input_type" in options:
            raise InvalidRequestError(
                "leave this option out: each text is read as a query, and its pair as a document",
                field="input_type",
            )

        def side(own: Iterable[Example], field: str, input_type: str) -> Iterator[Any]:
            jobs = ((e, [] if e.fault else [e.texts[field]]) for e in own)
            return runner.run(jobs, {**options, "input_type": input_type, **COMPACT})

        queries, documents = tee(examples)
        streams = side(queries, "text", "query"), side(documents, "text_pair", "document")
        for (example, query), (_, document) in zip(*streams, strict=True):
            if error := next((o for o in (query, document) if isinstance(o, BerthError)), None):
                yield replace(example, fault=within_field(error)), None
            else:
                yield example, query + document

    def _predicted(self, result: Any) -> float:
        return mean_maxsim(*result)


def mean_maxsim(query: Any, document: Any) -> float:
    """MaxSim divided by the query's length, so that different queries' scores are comparable."""
    matches = best_matches(token_vectors(query), token_vectors(document))
    return float(matches.sum() / max(len(matches), 1))
