"""Token classification (NER): the entities in a text of any length."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict

from berth.errors import InvalidRequestError
from berth.repository.manifest import Manifest
from berth.tasks import heads, margins, thresholds
from berth.tasks.base import (
    DISTINCT_LABELS,
    NOT_EMPTY,
    WHOLE,
    Confidence,
    Request,
    Task,
    Text,
    Texts,
    Truncated,
    with_example,
)
from berth.tasks.entity_groups import Flags, Tagged, Vote, group_words, rival_scores, tag_words
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits, softmax
from berth.tasks.prepared import Encoded
from berth.tasks.tags import OUTSIDE, read_tags
from berth.tasks.thresholds import Threshold
from berth.tasks.windowing import WindowSize, check_window_size
from berth.tokenization import words
from berth.tokenization.chunks import with_context
from berth.tokenization.spans import whole_words, without_spaces
from berth.tokenization.tensorizer import Tensorizer, TokenSequence
from berth.tokenization.tokenizer import Tokens

Aggregation = Literal["words", "none", "simple", "first", "average", "max"]

# Most taggers were trained on single sentences, and miss names late in a longer window.
DEFAULT_WINDOW = 128

_Label = Annotated[str, Field(min_length=1, max_length=200)]
_VOTES: dict[str, Vote] = {"average": "average", "max": "max"}


class EntitiesRequest(Request):
    model_config = with_example(inputs="We flew from Oslo to Ouagadougou.")

    inputs: Texts
    labels: Annotated[list[_Label], NOT_EMPTY, DISTINCT_LABELS] | None = Field(
        None, description="For a GLiNER model: the kinds of entity to find, in your own words."
    )
    nested: bool = Field(False, description="For a GLiNER model: keep entities inside others.")
    multi_label: bool = Field(False, description="For a GLiNER model: let a span have many labels.")
    aggregation: Aggregation = Field(
        "words",
        description="How tokens are grouped into entities. "
        "`words` groups whole words. The others are transformers' strategies.",
    )
    window: WindowSize | None = Field(
        None,
        description="The most tokens in a window. "
        f"If left out: {DEFAULT_WINDOW}, and no window runs from one paragraph into the next. "
        "For a GLiNER model: as many as it was trained on.",
    )
    stride: Annotated[int, Field(ge=0), WHOLE] = Field(
        16,
        description="Tokens that neighbouring windows share; at most half of a window. "
        "For a GLiNER model, the default is 64.",
    )
    ignore_labels: Annotated[list[Text], Field(fail_fast=True)] = Field(
        [OUTSIDE], description="Labels to leave out of the result, such as LOC, or whole tags."
    )
    threshold: Threshold | None = Field(
        None,
        description="The minimum confidence of an entity, as a number or by label. "
        "For a GLiNER model, the default is 0.5.",
    )


class Entity(TypedDict):
    label: str
    text: str
    start: int
    end: int
    confidence: Confidence


class Found(TypedDict):
    entities: Annotated[list[Entity], Field(description="In order; input[start:end] == text.")]
    truncated: Truncated


class Entities(Task[str, EntitiesRequest, Found]):
    name = "token_classification"
    head = heads.TOKEN
    has_labels = True
    has_margin = True
    route = "entities"
    summary = "Find entities in texts"
    request_type = EntitiesRequest
    result_type = Found

    def __init__(self, manifest: Manifest, tensorizer: Tensorizer) -> None:
        super().__init__(manifest, tensorizer)
        tags = read_tags(manifest.labels)
        self._tags = [tags[name] for name in manifest.labels]
        self._kinds = [tag.kind for tag in self._tags]

    def check_options(self, request: EntitiesRequest, budget: RequestBudget) -> None:
        for name in ("labels", "nested", "multi_label"):
            if getattr(request, name):
                raise InvalidRequestError(
                    "only a GLiNER model takes this option. This model has fixed labels", field=name
                )
        budget.check("ignore_labels", len(request.ignore_labels), "max_labels")
        check_window_size(request.window, self.tensorizer)

    def check_labels(self, request: EntitiesRequest, elsewhere: Collection[str]) -> None:
        named, ignored = thresholds.named_in(request.threshold), request.ignore_labels
        also = [*self.manifest.labels]
        if elsewhere and not {*named, *ignored} <= {OUTSIDE, *also, *self._kinds}:
            also += [*elsewhere, *(tag.kind for tag in read_tags(list(elsewhere)).values())]
        # O is the default here and in clients, so it passes on a model that has none.
        thresholds.refuse_unknown("ignore_labels", ignored, self._kinds, also=[OUTSIDE, *also])
        thresholds.refuse_unknown("threshold", named, self._kinds, also=also)

    def encode(self, item: str, request: EntitiesRequest, budget: RequestBudget) -> Encoded[Found]:
        tokens = budget.read(self.tensorizer, item)
        size = min(request.window or DEFAULT_WINDOW, self.tensorizer.room(1))
        context = min(request.stride, size // 2) // 2
        by_paragraph = request.window is None
        spans = budget.listed(with_context(item, tokens, size, context, by_paragraph=by_paragraph))
        rows = budget.take_windows(self.tensorizer.join(tokens[window]) for _, window in spans)

        def decode(outputs: Sequence[Logits]) -> Found:
            if not len(tokens):
                return Found(entities=[], truncated=False)
            probabilities = _stitch(rows, spans, outputs)
            entities = self._entities(item, tokens, probabilities, request, budget)
            return Found(entities=list(entities), truncated=False)

        def margin(outputs: Sequence[Logits]) -> float:
            if not len(tokens):
                return math.inf
            starts_word = self._word_starts(item, tokens, request.aggregation)
            vote = _VOTES.get(request.aggregation, "first")
            probabilities = _stitch(rows, spans, outputs)
            lead = margins.probability_lead(rival_scores(probabilities, starts_word, vote))
            if request.threshold is None:
                return lead
            runs, wanted, least = self._runs(probabilities, starts_word, request)
            return min(lead, margins.distance(runs.confidences[wanted], least[wanted]))

        return Encoded(rows, decode, margin)

    def _entities(
        self,
        text: str,
        tokens: Tokens,
        probabilities: Logits,
        request: EntitiesRequest,
        budget: RequestBudget,
    ) -> Iterator[Entity]:
        aggregation = request.aggregation
        labels = self.manifest.labels if aggregation == "none" else self._kinds
        starts_word = self._word_starts(text, tokens, aggregation)
        runs, wanted, least = self._runs(probabilities, starts_word, request)
        wanted &= runs.confidences >= least
        # The offsets of a word's last token miss any accent that the normalizer stripped.
        settle = whole_words if aggregation == "words" else without_spaces
        budget.reserve_candidates(int(wanted.sum()))
        lasts = np.append(runs.firsts[1:], len(tokens)) - 1
        for index in np.flatnonzero(wanted):
            first, last = tokens.offsets[runs.firsts[index]], tokens.offsets[lasts[index]]
            start, end = settle(text, int(first[0]), int(last[1]))
            if start < end:
                yield Entity(
                    label=labels[runs.tags[index]],
                    text=text[start:end],
                    start=start,
                    end=end,
                    confidence=float(runs.confidences[index]),
                )

    def _runs(
        self, probabilities: Logits, starts_word: Flags, request: EntitiesRequest
    ) -> tuple[Tagged, Flags, Logits]:
        """Every candidate entity, whether its label is wanted, and its threshold."""
        runs = tag_words(probabilities, starts_word, _VOTES.get(request.aggregation, "first"))
        if request.aggregation != "none":
            runs = group_words(runs, self._tags)
        names = list(zip(self.manifest.labels, self._kinds, strict=True))
        ignored, named = set(request.ignore_labels), thresholds.named_in(request.threshold)
        keys = [tag if tag in named else kind for tag, kind in names]
        least = thresholds.for_each(keys, request.threshold, 0.0)
        kept = [ignored.isdisjoint(both) for both in names]
        return runs, np.array(kept)[runs.tags], np.array(least)[runs.tags]

    def _word_starts(self, text: str, tokens: Tokens, aggregation: Aggregation) -> Flags:
        if aggregation in ("none", "simple"):
            return np.ones(len(tokens), bool)
        tokenizer = self.tensorizer.tokenizer
        if aggregation == "words":
            flags = words.starts(tokenizer, text, tokens)
        else:
            unknown_id = self.manifest.special_tokens.unknown_id
            flags = words.starts_as_in_transformers(tokenizer, text, tokens, unknown_id)
        starts = np.fromiter(flags, bool, len(tokens))
        starts[0] = True
        return starts


def _stitch(
    rows: Sequence[TokenSequence], spans: Sequence[tuple[slice, slice]], outputs: Sequence[Logits]
) -> Logits:
    """Each token's probabilities, from the window whose own chunk holds it."""
    stitched = np.empty((spans[-1][0].stop, outputs[0].shape[-1]), np.float32)
    for row, (chunk, window), output in zip(rows, spans, outputs, strict=True):
        own = slice(chunk.start - window.start, chunk.stop - window.start)
        stitched[chunk] = softmax(output[row.positions[row.sources == 0][own]])
    return stitched
