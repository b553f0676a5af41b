"""Formats the report of `berth compare` for a terminal."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from berth.cli.terminal import figure, metric_name, printable, table
from berth.errors import clip

CHANGES_SHOWN = 10


def describe_comparison(report: Mapping[str, Any], first_changes: Iterable[Any]) -> str:
    a, b = report["a"], report["b"]
    blocks = [
        "\n".join(printable(f"{key.upper()}  {report[key]['model']}") for key in "ab"),
        *(_metrics(a["metrics"], b["metrics"]) if a["metrics"] else ()),
        _speed(a, b, report["speed_ratio"]),
        table(list(_counts(report))),
        *map(_change, first_changes),
    ]
    if report["changed"] > CHANGES_SHOWN:
        blocks.append(f"--json lists all {report['changed']} rows that changed.")
    if (gate := report.get("gate")) and gate["passed"]:
        name = metric_name(gate["metric"])
        blocks.append(f"Passed: B's {name} is at most {gate['max_drop']:g} below A's.")
    return "\n\n".join(blocks)


def _metrics(a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[str]:
    # Merge both sides' names: only a model that lacks some of the file's labels counts such rows.
    overall = [name for name, value in {**a, **b}.items() if not isinstance(value, dict)]
    rows = [[metric_name(name), *_beside(name, a.get(name), b.get(name))] for name in overall]
    yield table([["", "A", "B", "B - A"], *rows])
    sides = a.get("per_label", {}), b.get("per_label", {})
    if rows := [
        [label, *_beside("f1", *(side.get(label, {}).get("f1") for side in sides))]
        for label in sides[0] | sides[1]
    ]:
        yield table([["F1 by label", "A", "B", "B - A"], *rows])


def _beside(name: str, a: Any, b: Any) -> list[str]:
    change = "" if None in (a, b) else "+" * (b >= a) + figure(name, b - a)
    return [figure(name, a), figure(name, b), change]


def _speed(a: Mapping[str, Any], b: Mapping[str, Any], ratio: float) -> str:
    rows = [
        [name, f"{a[key]:.1f}", f"{b[key]:.1f}", f"{times:.2f}"]
        for name, key, times in (
            ("rows per second", "rows_per_second", ratio),
            ("ms for one row", "latency_ms", b["latency_ms"] / a["latency_ms"]),
        )
    ]
    return table([["", "A", "B", "B / A"], *rows])


def _counts(report: Mapping[str, Any]) -> Iterator[list[str]]:
    yield from ([n, str(report[n])] for n in ("rows", "failed", "unlabelled") if n in report)
    yield [f"agreement on {report['agreement_on']}", figure("agreement", report["agreement"])]
    yield ["changed", str(report["changed"])]
    yield from (
        [f"{name} by B", str(report[name])] for name in ("fixed", "broken") if name in report
    )


def _change(change: Mapping[str, Any]) -> str:
    verdict = f" ({change['verdict']})" if change["verdict"] else ""
    texts = " | ".join(clip(text, 100) for text in change["input"].values())
    lines = [f"{change['place']}{verdict}: {texts}"]
    for name, key in (("expected", "expected"), ("A", "a"), ("B", "b")):
        if change[key] not in (None, {}):
            lines.append(f"  {name:<8}  {clip(_short(change[key]), 200)}")
    return "\n".join(map(printable, lines))


def _short(value: Any) -> str:
    match value:
        case {"text": text, "start": start}:
            return f"{value.get('label', '')} {text!r} at {start}".lstrip()
        case dict():
            # A flag, such as `unsure`, is shown by its name.
            parts = (k if v is True else _short(v) for k, v in value.items() if v is not False)
            return " ".join(parts)
        case list():
            return ", ".join(map(_short, value)) or "none"
    return f"{value:.4f}" if isinstance(value, float) else str(value)
