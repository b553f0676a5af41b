"""Classification: labels for a text or a pair."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from itertools import product, starmap
from statistics import fmean
from typing import ClassVar

import numpy as np
from pydantic import Field

from berth.tasks import heads
from berth.tasks.base import Count, PackedTask, with_example
from berth.tasks.decisions import Classified, Decider
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits, sigmoid, softmax
from berth.tasks.passages import FlaggingRequest, Search, split_passages
from berth.tasks.prepared import Encoded
from berth.tasks.sequence import Item, Pairs, TextPair, as_pair, read_pair, whole_pairs
from berth.tasks.windowing import PairSpan, span_of, split
from berth.tokenization.tensorizer import TokenSequence
from berth.tokenization.tokenizer import TextOrPair

_JSON_BYTES_PER_SCORE = 40


class ClassifyRequest(FlaggingRequest):
    model_config = with_example(inputs=["A warm, funny film.", "I want a refund."])

    inputs: Pairs
    top_k: Count | None = Field(None, description="How many labels `scores` lists. Default: all.")


class Classification(PackedTask[Item, ClassifyRequest, Classified]):
    name = "classification"
    head = heads.SEQUENCE
    has_labels = True
    has_margin = True
    route = "classify"
    summary = "Classify texts or pairs"
    request_type = ClassifyRequest
    result_type = Classified
    fields: ClassVar = {"text": True, "text_pair": False}

    def check_options(self, request: ClassifyRequest, budget: RequestBudget) -> None:
        request.check_windows(self.tensorizer, budget)

    def check_labels(self, request: ClassifyRequest, elsewhere: Collection[str]) -> None:
        request.check_labels(self.manifest.labels, elsewhere)

    def reads_offsets(self, request: ClassifyRequest) -> bool:
        return request.always_splits or bool(request.flag)

    def whole_texts(self, request: ClassifyRequest) -> list[TextOrPair] | None:
        if request.always_splits or request.flag:
            return None
        return whole_pairs(request.inputs, self.tensorizer.prompt)

    def postprocess(self, request: ClassifyRequest, outputs: Logits) -> list[Classified]:
        return self._decider(request).results(self.activation(request)(outputs))

    def margins(self, request: ClassifyRequest, outputs: Logits) -> Logits:
        # Use the model's own activation, since a client's may not give probabilities.
        return self._decider(request).margins(Classification.activation(self, request)(outputs))

    def result_bytes(self, request: ClassifyRequest) -> int:
        count = len(self.manifest.labels)
        return int((min(request.top_k or count, count) + 2) * self._score_bytes)

    @cached_property
    def _score_bytes(self) -> float:
        return _JSON_BYTES_PER_SCORE + fmean(map(len, self.manifest.labels))

    def encode(
        self, item: Item, request: ClassifyRequest, budget: RequestBudget
    ) -> Encoded[Classified]:
        activation, decider = self.activation(request), self._decider(request)
        reading = read_pair(
            self.tensorizer, as_pair(item), request, budget, decider.usual_aggregate
        )
        budget.reserve_candidates(len(reading.spans) * len(decider.labels[: request.top_k]))

        def decode(outputs: Sequence[Logits]) -> Classified:
            return reading.result(activation(np.array(outputs)), decider.result)

        def confidences(outputs: Sequence[Logits]) -> Logits:
            # Use the model's own activation, since a client's may not give probabilities.
            return Classification.activation(self, request)(np.array(outputs))

        whole = Encoded(reading.rows, decode, lambda o: decider.margin(confidences(o), reading))
        if not request.flag:
            return whole
        search = Search(decider, request.flag, confidences, lambda o: activation(np.array(o)))
        return search.added_to(whole, self._passages(as_pair(item), request, budget), budget)

    def _passages(
        self, item: TextPair, request: ClassifyRequest, budget: RequestBudget
    ) -> Iterator[tuple[PairSpan, list[TokenSequence]]]:
        """Each passage's span and sequences.

        For a pair, the longer text is split, and each passage is paired with all of the other
        text.
        """
        tensorizer, size = self.tensorizer, request.passage_size
        if item.text_pair is None:
            room = tensorizer.room(1)
            sides = [split_passages(tensorizer, item.text, room, size, tensorizer.prompt, budget)]
        else:
            texts = [(item.text, tensorizer.prompt), (item.text_pair, "")]
            is_second = len(item.text_pair) > len(item.text)
            (text, prompt), (other, its_prompt) = texts[::-1] if is_second else texts
            room, tokens = tensorizer.room(2), budget.read(tensorizer, its_prompt + other)
            others = budget.listed(split(other, tokens, room // 2, None, its_prompt))
            room -= max(len(window.tokens) for window in others)
            sides = [split_passages(tensorizer, text, room, size, prompt, budget), others]
            sides = sides[::-1] if is_second else sides
        rows = ([tensorizer.join(*(w.tokens for w in both))] for both in product(*sides))
        return zip(starmap(span_of, product(*sides)), rows, strict=True)

    def activation(self, request: ClassifyRequest) -> Callable[[Logits], Logits]:
        return sigmoid if self._decider(request).scores_each_alone else softmax

    def _decider(self, request: ClassifyRequest) -> Decider:
        manifest = self.manifest
        return Decider(
            manifest.labels,
            manifest.multi_label,
            request.threshold,
            request.top_k,
            request.aggregate,
        )
