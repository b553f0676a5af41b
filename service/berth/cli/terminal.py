"""Results and metrics, for a person to read."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from berth.errors import clip

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_NUMBERS_SHOWN = 6
_MOST_CONFUSION_LABELS = 20
_NOT_SHARES = {"pearson", "spearman", "perplexity"}
_WORDS = {"f1": "F1", "macro_f1": "macro F1", "micro_f1": "micro F1"}


def printable(text: str) -> str:
    """A user's text must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def describe_result(texts: Sequence[object], result: Mapping[str, Any]) -> str:
    heading = " | ".join(clip(str(text), 100) for text in texts)
    return "".join(f"{printable(line)}\n" for line in (heading, *_outline(result, "  ")))


def describe_metrics(metrics: Mapping[str, Any]) -> str:
    figures = [
        [_word(name), _figure(name, value)]
        for name, value in metrics.items()
        if not isinstance(value, dict)
    ]
    blocks = [_table(figures)]
    if per_label := metrics.get("per_label"):
        names = list(next(iter(per_label.values())))
        rows = [[label, *map(_figure, names, rates.values())] for label, rates in per_label.items()]
        blocks.append(_table([["label", *map(_word, names)], *rows]))
    if len(confusion := metrics.get("confusion", {})) > _MOST_CONFUSION_LABELS:
        blocks.append("--json gives the confusion matrix, which is too wide to show here.")
    elif confusion:
        rows = [[label, *map(str, counts.values())] for label, counts in confusion.items()]
        blocks.append(_table([["true \\ predicted", *confusion], *rows]))
    return "\n\n".join(blocks)


def _outline(values: Mapping[str, Any], indent: str) -> Iterator[str]:
    for name, value in values.items():
        if not _is_nested(value):
            yield f"{indent}{name}: {_short(value)}"
            continue
        yield f"{indent}{name}:"
        for part in value:
            plain = [f"{key} {_short(v)}" for key, v in part.items() if not _is_nested(v)]
            yield f"{indent}  {', '.join(plain)}"
            yield from _outline({k: v for k, v in part.items() if _is_nested(v)}, indent + "    ")


def _is_nested(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _short(value: object) -> str:
    if isinstance(value, list):
        long = len(value) > _NUMBERS_SHOWN and isinstance(value[0], float)
        shown = ", ".join(map(_short, value[:_NUMBERS_SHOWN] if long else value)) or "none"
        return f"{shown}, ... ({len(value)} values)" if long else shown
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def _word(name: str) -> str:
    return _WORDS.get(name, name.replace("_", " "))


def _figure(name: str, value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if name in _NOT_SHARES else f"{value:.2%}"
    return "undefined" if value is None else str(value)


def _table(rows: list[list[str]]) -> str:
    rows = [list(map(printable, row)) for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows
    )
