"""Formats results and metrics for a terminal."""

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
    """Escapes control characters, so that a user's text cannot send commands to the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def describe_result(texts: Sequence[object], result: Mapping[str, Any]) -> str:
    heading = " | ".join(clip(str(text), 100) for text in texts)
    return "".join(f"{printable(line)}\n" for line in (heading, *_outline(result, "  ")))


def describe_metrics(metrics: Mapping[str, Any]) -> str:
    figures = [
        [metric_name(name), figure(name, value)]
        for name, value in metrics.items()
        if not isinstance(value, dict)
    ]
    blocks = [table(figures)]
    if per_label := metrics.get("per_label"):
        blocks.append(_rates_table("label", per_label))
    if len(confusion := metrics.get("confusion", {})) > _MOST_CONFUSION_LABELS:
        blocks.append("--json gives the confusion matrix, which is too wide to show here.")
    elif confusion:
        rows = [[label, *map(str, counts.values())] for label, counts in confusion.items()]
        blocks.append(table([["true \\ predicted", *confusion], *rows]))
    if by_threshold := metrics.get("by_threshold"):
        blocks.append(_rates_table("threshold", by_threshold))
    return "\n\n".join(blocks)


def _rates_table(heading: str, by_key: Mapping[str, Mapping[str, Any]]) -> str:
    names = list(next(iter(by_key.values())))
    rows = [[key, *map(figure, names, rates.values())] for key, rates in by_key.items()]
    return table([[heading, *map(metric_name, names)], *rows])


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


def metric_name(name: str) -> str:
    return _WORDS.get(name, name.replace("_", " "))


def figure(name: str, value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if name in _NOT_SHARES else f"{value:.2%}"
    return "undefined" if value is None else str(value)


def table(rows: list[list[str]]) -> str:
    rows = [list(map(printable, row)) for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows
    )
