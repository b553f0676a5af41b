"""SQuAD's exact match and F1."""

import re
import string
from collections import Counter
from decimal import Decimal
from itertools import zip_longest
from typing import Any, NamedTuple

from berth.errors import BerthError
from berth.evaluation.examples import Metrics, Scorer, Texts, named, texts_of
from berth.evaluation.survey import is_mark
from berth.files.cells import as_whole, unpacked
from berth.files.columns import QUESTIONS
from berth.files.json_text import shown
from berth.files.rows import Cells, check_texts

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(a|an|the)\b")


class Answer(NamedTuple):
    text: str
    start: int | None
    """The answer's offset in the context, if the file gives one."""


class Answers(Scorer[list[Answer]]):
    """Scores question answering. Gold is the list of right answers, empty if there are none."""

    layouts = (QUESTIONS, named("label", "answers", "answer", "answer_text", "label"))
    main_metric = "f1"

    def read(self, values: Cells) -> tuple[Texts, list[Answer]]:
        texts, cell = texts_of(values), values["label"]
        # An answer such as [1] is a piece of its context, and no list.
        is_quoted = isinstance(cell, str) and cell != "[]" and cell in texts["context"]
        if isinstance(cell, str) and is_mark(cell.strip()) and not is_quoted:
            raise BerthError(
                f"the answer {shown(cell)} is not in the context. If the question has no answer, "
                f"empty the cell. If nobody answered it, give --unlabelled={shown(cell.strip())}"
            )
        answers = _answers(cell if is_quoted else unpacked(cell))
        for answer in answers:
            check_texts({"answer": answer.text})
        return texts, [answer for answer in answers if answer.text.strip()]

    def clear(self) -> None:
        self._rows, self._exact, self._f1 = 0, 0, 0.0

    def add(self, gold: list[Answer], result: Any) -> bool:
        found = result["answers"][0]["text"] if result["answers"] else ""
        right = [answer.text for answer in gold if _words(answer.text)] or [""]
        is_exact = _words(found) in map(_words, right)
        self._rows += 1
        self._exact += is_exact
        self._f1 += max(answer_f1(found, answer) for answer in right)
        return is_exact

    def metrics(self) -> Metrics:
        return {"exact_match": self._exact / self._rows, "f1": self._f1 / self._rows}


def answer_f1(found: str, right: str) -> float:
    ours, theirs = _words(found), _words(right)
    if not (ours and theirs):
        return float(ours == theirs)
    return 2 * (Counter(ours) & Counter(theirs)).total() / (len(ours) + len(theirs))


def _words(answer: str) -> list[str]:
    """SQuAD's normal form: no case, punctuation or articles."""
    return _ARTICLE.sub(" ", answer.lower().translate(_NO_PUNCTUATION)).split()


def _answers(cell: object) -> list[Answer]:
    match cell:
        case None:
            return []
        case str() | int() | float() | Decimal():
            return [Answer(str(cell), None)]
        case list():
            return [answer for part in cell for answer in _answers(part)]
        case {"text": str(text), **others}:
            return [Answer(text, as_whole(others.get("answer_start", others.get("start"))))]
        case {"text": list(texts), **others} if all(isinstance(text, str) for text in texts):
            starts = others.get("answer_start")
            places = map(as_whole, starts[: len(texts)] if isinstance(starts, list) else [])
            return [Answer(text, start) for text, start in zip_longest(texts, places)]
    raise BerthError(f'the answer {shown(cell)} is neither a text nor an object with "text"')
