"""One of the two models in a comparison."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from berth.evaluation.examples import Example, Scorer
from berth.library.runner import Options, Runner


@dataclass(frozen=True)
class Side:
    name: str
    runner: Runner
    scorer: Scorer[Any]
    options: Options

    def results(self, examples: Iterable[Example]) -> Iterator[tuple[Example, Any]]:
        return self.scorer.results(self.runner, examples, self.options)
