"""A file of labelled rows, checked as a whole before a model is run on it."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any

from berth.errors import BerthError, clip
from berth.evaluation.examples import Example, Scorer, read_examples
from berth.evaluation.labels import folded
from berth.evaluation.left_out import LeftOut
from berth.evaluation.survey import survey
from berth.files.cells import as_number
from berth.files.columns import Columns, Named, listed
from berth.files.reading import DataFile, read_rows
from berth.files.rows import FileRow
from berth.files.tools.capture import is_model_labelled

logger = logging.getLogger(__name__)

_SHORTEST_PREFIX = 3
_ALIKE = 0.8


class LabelledFile:
    """The examples to score. `file` is read several times, and so cannot be a pipe."""

    def __init__(
        self,
        file: DataFile,
        scorer: Scorer[Any],
        columns: Named,
        unlabelled: Sequence[str] | None = None,
    ) -> None:
        self._file, self._scorer, self._columns = file, scorer, columns
        self.model_labelled = 0
        """How many captured rows still have the label that a model gave them."""
        values = survey(str(file), self._counted_rows(), scorer, unlabelled)
        scorer.labels.is_open = True
        if scorer.labels.names and not scorer.has_scores:
            self._check_numbers(values)

        self.left_out = LeftOut()
        examples = self.left_out.sift(read_examples(file, scorer, columns))
        used = Counter(name for e in examples if not e.fault for name in scorer.labels_in(e.gold))
        self._foreign = {name: n for name, n in used.most_common() if not scorer.knows(name)}
        self._check_foreign(used)

    def __iter__(self) -> Iterator[Example]:
        return LeftOut().sift(read_examples(self._file, self._scorer, self._columns))

    def __len__(self) -> int:
        return self.left_out.rows - self.left_out.count

    @property
    def counts(self) -> dict[str, int]:
        """For a report: the rows with no label, and those with a model's, if there are any."""
        counts = {"unlabelled": self.left_out.count, "model_labelled": self.model_labelled}
        return {name: count for name, count in counts.items() if count}

    def report(self) -> None:
        """Say which rows are left out, and which labels the model cannot give."""
        self.left_out.report(str(self._file))
        if self._foreign:
            counts = ", ".join(f"{name!r} ({count})" for name, count in self._foreign.items())
            logger.warning("The model has no label %s, so it misses those.", clip(counts, 200))

    def _counted_rows(self) -> Iterator[FileRow]:
        columns = Columns(*self._scorer.layouts, given=self._columns)
        for row in read_rows(self._file, columns):
            self.model_labelled += is_model_labelled(row, columns)
            yield row

    def _check_numbers(self, values: set[str]) -> None:
        """Refuse the file if a number matches no label, since the others may be misread too."""
        for value in sorted(value for value in values if as_number(value) is not None):
            try:
                self._scorer.labels.name_of(value)
            except BerthError as error:
                raise BerthError(
                    f"{self._file}: {error}. Say what the file's numbers stand for, as in "
                    f"--label-names={value}=NAME,... If it marks no label: --unlabelled={value}"
                ) from error

    def _check_foreign(self, used: Counter[str]) -> None:
        """Refuse labels that may be the model's own under other names, and would count as wrong."""
        labels, own = self._scorer.labels, self._scorer.predicted_labels.names
        unclear = [name for name in self._foreign if not labels.explains(name)]
        twins = {
            name: label
            for name in unclear
            for label in own
            if _bare(name) == _bare(label) or (label not in used and _alike(name, label))
        }
        if twins:
            cause = f"{listed([*twins])} may be the model's {listed([*twins.values()])}"
        elif unclear and len(self._foreign) == len(used):
            cause = f"the model has no label {listed(unclear)}, only {listed(own)}"
            twins = dict.fromkeys(unclear, "NAME")
        else:
            return
        pairs, first = (",".join(map("=".join, twins.items())), clip(next(iter(twins)), 40))
        raise BerthError(
            f"{self._file}: {cause}. Rename the file's labels: --label-names '{clip(pairs, 300)}'. "
            f"To keep a label that the model really lacks, write '{first}={first}'."
        )


def _bare(name: str) -> str:
    """A name without its spaces and separators, and without a full stop at its end."""
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)|\.$", "", folded(name))


def _alike(first: str, second: str) -> bool:
    short, long = sorted((first.casefold(), second.casefold()), key=len)
    is_prefix = len(short) >= _SHORTEST_PREFIX and long.startswith(short)
    return is_prefix or SequenceMatcher(None, short, long).ratio() >= _ALIKE
