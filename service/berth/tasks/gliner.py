"""Entities of the kinds that a request names, found by a GLiNER span model."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from berth.errors import InvalidRequestError, LimitExceededError
from berth.repository.manifest import Manifest, Spans
from berth.tasks import heads, thresholds
from berth.tasks.base import Task
from berth.tasks.entities import Entities, EntitiesRequest, Entity, Found
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits, sigmoid
from berth.tasks.prepared import Encoded
from berth.tasks.tags import OUTSIDE
from berth.tasks.windowing import check_window_size
from berth.tokenization.chunks import with_context
from berth.tokenization.split_words import Words, split_words
from berth.tokenization.tensorizer import Tensorizer, TokenSequence
from berth.tokenization.tokenizer import Tokens

_DEFAULT_THRESHOLD = 0.5
_DEFAULT_STRIDE = 64
_LEAST_ROOM = 16


@dataclass(frozen=True, slots=True)
class _Prompt:
    """The tokenized labels, which start every sequence."""

    tokens: Tokens
    picks: list[int]
    """The index of the token that represents each label."""


@dataclass(frozen=True, slots=True)
class _Window:
    words: range
    own: range
    """The words at which this window's spans may start. The others are context."""


class GlinerEntities(Task[str, EntitiesRequest, Found]):
    """`Entities` on a GLiNER model. model/gliner.py describes the model's output."""

    name = Entities.name
    chosen_by = "labels"
    head = heads.SPANS
    route = Entities.route
    request_type = EntitiesRequest
    result_type = Found

    def __init__(self, manifest: Manifest, tensorizer: Tensorizer) -> None:
        super().__init__(manifest, tensorizer)
        assert manifest.spans
        self._spans = manifest.spans

    def check_options(self, request: EntitiesRequest, budget: RequestBudget) -> None:
        if not request.labels:
            raise InvalidRequestError(
                'a GLiNER model needs the kinds of entity to find, such as ["person", "email"]',
                field="labels",
            )
        if request.aggregation == "none":
            raise InvalidRequestError("a GLiNER model gives no tags", field="aggregation")
        budget.check("labels", len(request.labels), "max_labels")
        budget.check("ignore_labels", len(request.ignore_labels), "max_labels")
        check_window_size(request.window, self.tensorizer)

    def check_labels(self, request: EntitiesRequest, elsewhere: Collection[str]) -> None:
        labels, also = request.labels or (), [OUTSIDE, *self.manifest.defaults.get("labels", ())]
        named = {
            "threshold": thresholds.named_in(request.threshold),
            "ignore_labels": request.ignore_labels,
        }
        for field, own in named.items():
            thresholds.refuse_unknown(field, own, labels, also=also, owner="the request")

    def characters(self, item: str, request: EntitiesRequest) -> int:
        return super().characters(item, request) + sum(map(len, request.labels or ()))

    def texts(self, item: str, request: EntitiesRequest) -> list[str]:
        return list(request.labels or ())

    def encode(self, item: str, request: EntitiesRequest, budget: RequestBudget) -> Encoded[Found]:
        labels = request.labels or []
        prompt = self._prompt(labels)
        words = whole = split_words(self.tensorizer.tokenizer, item, budget.tokens_left)
        budget.check_room(len(words.tokens))
        room = self.tensorizer.room(1) - len(prompt.tokens)
        if len(words) <= self._spans.max_words and len(words.tokens) <= min(
            room, request.window or room
        ):
            windows = [_Window(range(len(words)), range(len(words)))]
        else:
            words, windows = _in_windows(item, words, room, self._spans, request, budget)
        rows = budget.take_windows(self._row(prompt, words, window.words) for window in windows)
        least = np.array(thresholds.for_each(labels, request.threshold, _DEFAULT_THRESHOLD))

        def shrink(index: int, output: Logits) -> Logits:
            confidences = sigmoid(_span_logits(output, len(labels), self._spans.max_width))
            found = _candidates(confidences, least, windows[index], request.multi_label)
            budget.reserve_candidates(len(found))
            return found

        def decode(candidates: Sequence[Logits]) -> Found:
            entities = []
            for first, last, label, confidence in _best(np.concatenate(candidates), request):
                if (name := labels[label]) not in request.ignore_labels or name == OUTSIDE:
                    start = int(words.tokens.offsets[words.bounds[first], 0])
                    end = int(words.tokens.offsets[words.bounds[last], 1])
                    entities.append(
                        Entity(
                            label=name,
                            text=item[start:end],
                            start=start,
                            end=end,
                            confidence=confidence,
                        )
                    )
            return Found(entities=entities, truncated=len(words.tokens) < len(whole.tokens))

        return Encoded(rows, decode, shrink=shrink)

    def _prompt(self, labels: Sequence[str]) -> _Prompt:
        ids: list[int] = []
        picks = []
        for label in labels:
            picks.append(len(ids) + (not self._spans.reads_marker))
            ids += [self._spans.label_id, *self.tensorizer.tokenize(label).ids.tolist()]
        ids.append(self._spans.separator_id)
        if self.tensorizer.room(1) - len(ids) < _LEAST_ROOM:
            raise LimitExceededError(
                f"the labels take {len(ids)} tokens, which leaves the text no room in the model's "
                f"{self.tensorizer.max_length}. Send fewer labels, or shorter ones."
            )
        return _Prompt(Tokens(np.array(ids), np.zeros((len(ids), 2), np.int64)), picks)

    def _row(self, prompt: _Prompt, words: Words, window: range) -> TokenSequence:
        starts = words.bounds[window.start : window.stop + 1]
        row = self.tensorizer.join(prompt.tokens + words.tokens[starts[0] : starts[-1]])
        first = int(np.argmax(row.sources == 0))
        word_picks = starts[:-1] - starts[0] + first + len(prompt.tokens)
        row.mask_positions = [*(first + pick for pick in prompt.picks), *word_picks.tolist()]
        row.token_type_ids = np.zeros_like(row.ids)
        row.token_type_ids[word_picks] = 1
        return row


def _in_windows(
    text: str,
    words: Words,
    room: int,
    spans: Spans,
    request: EntitiesRequest,
    budget: RequestBudget,
) -> tuple[Words, list[_Window]]:
    """Split into windows that end at sentences. A word longer than a window is truncated."""
    size = min(room, spans.max_words, request.window or room)
    has_stride = "stride" in request.model_fields_set
    context = min(request.stride if has_stride else _DEFAULT_STRIDE, size // 2) // 2
    words, windows = words.clipped(size - 2 * context), []
    for chunk, tokens in budget.listed(with_context(text, words.tokens, size, context)):
        own, read = words.within(chunk), words.within(tokens)
        if not (has_stride or request.window):  # So that the widest span from its last word fits.
            most = words.within(slice(tokens.start, tokens.start + room)).stop
            read = range(read.start, max(read.stop, min(own.stop + spans.max_width - 1, most)))
        windows.append(_Window(read, own))
    return words, windows


def _span_logits(output: Logits, label_count: int, max_width: int) -> Logits:
    """`[words, widths, labels]`, with -inf for a span that would pass the last word."""
    size = output.shape[1] // 3
    labels, words = output[:label_count, 2 * size :], output[label_count:]
    weights, starts, ends = labels[:, :size], words[:, :size], words[:, size : 2 * size]
    # relu(start + end) is max(start, -end) + end, and the last term is the same for every width.
    by_end, negated = ends @ weights.T + labels[:, size], -ends
    logits = np.full((len(words), max_width, label_count), -np.inf, np.float32)
    for width in range(min(max_width, len(words))):
        count = len(words) - width
        inner = np.maximum(starts[:count], negated[width:])
        logits[:count, width] = inner @ weights.T + by_end[width:]
    return logits


def _candidates(confidences: Logits, least: Logits, window: _Window, multi_label: bool) -> Logits:
    """`[n, 4]`: the first word, last word, label and confidence of each span over its threshold."""
    passing = np.where(confidences > least, confidences, 0)
    if not multi_label:
        passing *= np.arange(passing.shape[2]) == passing.argmax(axis=2)[..., None]
    firsts, widths, labels = passing.nonzero()
    firsts += window.words.start
    found = np.column_stack([firsts, firsts + widths, labels, passing[passing > 0]])
    own: Logits = found[(firsts >= window.own.start) & (firsts < window.own.stop)]
    return own


def _best(candidates: Logits, request: EntitiesRequest) -> list[tuple[int, int, int, float]]:
    """Resolve overlaps as the gliner package does: the most confident span wins.

    The result is in text order.
    """
    covering: dict[int, set[tuple[int, int]]] = defaultdict(set)
    kept = []
    for *numbers, confidence in candidates[np.argsort(-candidates[:, 3], kind="stable")].tolist():
        first, last, label = map(int, numbers)
        words = range(first, last + 1)
        rivals = {span for word in words for span in covering[word]} - {(first, last)}
        crossed = (a < first <= b < last or first < a <= last < b for a, b in rivals)
        if not (any(crossed) if request.nested else rivals):
            kept.append((first, last, label, confidence))
            for word in words:
                covering[word].add((first, last))
    return sorted(kept, key=lambda span: (span[0], -span[1]))
