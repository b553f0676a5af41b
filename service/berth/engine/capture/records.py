"""The line of a capture file: an input, the label that the model gave it, and the whole result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any

import orjson

from berth.engine.shadow import Differences
from berth.repository.layout import Reference
from berth.tasks import AnyTask
from berth.tasks.base import Request
from berth.tasks.decisions import decision
from berth.tasks.tags import OUTSIDE
from berth.tokenization.tokenizer import Tokens

_FORMAT = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z
_NOT_OPTIONS = {"model", "inputs", "query"}


@dataclass(slots=True)
class Exchange:
    """An answered request. It has none of the request's headers, and so no key."""

    model: Reference
    task: AnyTask
    request: Request
    results: Sequence[Any]
    request_id: str
    time: datetime = field(default_factory=partial(datetime.now, UTC))
    differences: Differences | None = None
    _options: orjson.Fragment | None = None

    def held_bytes(self) -> int:
        """About the memory that this keeps alive, taking each result for the longest input's."""
        sizes = [self.task.characters(item, self.request) for item in self.request.inputs]
        return sum(sizes) + len(sizes) * self.task.reply_bytes(
            self.results[sizes.index(max(sizes))]
        )

    def has_text(self, index: int) -> bool:
        """False for an input of token ids, which no file could be read for."""
        return not isinstance(self.request.inputs[index], Tokens)

    def is_unsure(self, index: int) -> bool:
        """A model with one output is never unsure: below its threshold, it says no."""
        is_below = bool(self.results[index].get("unsure"))
        return is_below and self.task.reports_confidences and not self._has_one_output

    def shadow_differs(self, index: int) -> bool:
        return bool(self.differences and index in self.differences.results)

    def line(self, index: int, *, is_sampled: bool) -> bytes:
        """The input at `index`, in the columns that `predict`, `evaluate` and `train` look for."""
        result, is_unsure = self.results[index], self.is_unsure(index)
        reasons = {"sample": is_sampled, "unsure": is_unsure, "shadow": self.shadow_differs(index)}
        label = self._label(result)
        if not self._options:
            options = self.request.model_dump_json(exclude=_NOT_OPTIONS, exclude_unset=True)
            self._options = orjson.Fragment(options)
        record = {
            **self._texts(self.request.inputs[index]),
            # A guess is nothing to learn from or to be judged by.
            "label": None if is_unsure else label,
            "model_label": label,
            "reasons": [reason for reason, holds in reasons.items() if holds],
            "model": self.model.name,
            "version": self.model.version,
            "task": self.task.name,
            "captured_at": self.time,
            "request_id": self.request_id,
            "index": index,
            "options": self._options,
            "result": result,
        }
        if self.differences and reasons["shadow"]:
            record["shadow_version"] = self.differences.shadow.version
            record["shadow_result"] = self.differences.results[index]
        # `default` gets the arrays that are not contiguous.
        return orjson.dumps(record, lambda array: array.tolist(), _FORMAT)

    @property
    def _has_one_output(self) -> bool:
        return len(getattr(self.request, "labels", None) or self.task.manifest.labels) == 1

    def _texts(self, item: Any) -> dict[str, str]:
        if not isinstance(item, str):
            return {name: text for name, text in vars(item).items() if text is not None}
        query = getattr(self.request, "query", None)
        return {"query": query, "document": item} if query else {"text": item}

    def _label(self, result: Any) -> Any:
        """A result as a labelled file would give it. None for vectors, which are no label."""
        needs_threshold = "labels" in result or self._has_one_output
        if needs_threshold and not self.task.reports_confidences:
            return None
        match result:
            case {"labels": labels} if "unsure" not in result:  # Multi-label.
                return labels
            case {"label": label} if self._has_one_output:
                return label if decision(result, one_output=True)[0] else f"not {label}"
            case {"label": label} | {"score": label}:
                return label
            case {"entities": entities} if getattr(self.request, "aggregation", "") != "none":
                found = (e for e in entities if e["label"] != OUTSIDE and e["text"].strip())
                return [{key: e[key] for key in ("label", "text", "start", "end")} for e in found]
            case {"answers": answers}:
                return [{"text": best["text"], "start": best["start"]} for best in answers[:1]]
            case {"masks": masks}:
                return [mask["candidates"][0]["token"] for mask in masks]
        return None
