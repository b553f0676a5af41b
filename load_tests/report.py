"""The benchmark's tables. Every figure is a median over the rounds."""

from statistics import median

from load_tests.results import Standing

MANY = 32
"""The clients that throughput is measured with. Latency is measured with one."""


def print_table(title: str, rows: list[dict[str, str]]) -> None:
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    print(f"\n### {title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def spread(values: list[float], form: str = ".2f") -> str:
    return f"{median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def print_load(name: str, standings: list[Standing]) -> None:
    """Ratios are to the best peer of the same precision in each column, taken round by round."""
    rows = []
    for standing in standings:
        row = {"Server": standing.name}
        for clients in sorted({clients for each in standings for clients in each.rounds}):
            latency = f"p50 / p99 ms, {clients} client{'s' * (clients > 1)}"
            row[latency] = _latency(standing, clients)
            if clients == MANY:
                rates = standing.rates(MANY) if MANY in standing.rounds else []
                row["Requests/s"] = f"{median(rates):.1f}" if rates else ""
            best = _best_peer(standings, standing.precision, clients)
            row["p50 ratio" if clients == 1 else "Requests/s ratio"] = _ratio(
                standing, best, clients
            )
        if standing.agreement is not None:
            row["Agreement"] = _agreement(standing)
        rows.append(row)
    print_table(name, rows)


def print_summary(results: dict[str, list[Standing]]) -> None:
    rows, rechecks = [], []
    for load, standings in results.items():
        named = {standing.name: standing for standing in standings}
        for berth in filter(None, map(named.get, ("Berth fp32", "Berth int8"))):
            busy, alone = (_best_peer(standings, berth.precision, n) for n in (MANY, 1))
            rows.append(
                {
                    "Load": load,
                    "Precision": berth.precision,
                    f"Requests/s ratio, {MANY} clients": _ratio(berth, busy, MANY),
                    "Best peer in requests/s": busy.name if busy else "",
                    "p50 ratio, 1 client": _ratio(berth, alone, 1),
                    "Best peer in p50": alone.name if alone else "",
                    "Agreement: Berth / best peer": f"{_agreement(berth)} / {_agreement(busy)}",
                }
            )
        if recheck := named.get("Berth int8, recheck"):
            row = {"Load": load}
            for plain in ("Berth int8", "Berth fp32"):
                row[f"Requests/s over {plain}"] = _ratio(recheck, named.get(plain), MANY)
            for each in filter(None, (recheck, named.get("Berth int8"))):
                same = each.agreement_with_berth
                row[f"Same as Berth fp32: {each.name}"] = "" if same is None else f"{same:.2%}"
            rechecks.append(row)
    if rows:
        print_table("Berth against the best peer of the same precision", rows)
    if rechecks:
        print_table("Berth int8 with recheck", rechecks)


def _figures(standing: Standing, clients: int) -> list[float]:
    return standing.milliseconds(1) if clients == 1 else standing.rates(clients)


def _best_peer(standings: list[Standing], precision: str, clients: int) -> Standing | None:
    peers = [s for s in standings if s.is_peer and s.precision == precision and clients in s.rounds]
    best = min if clients == 1 else max
    return best(peers, key=lambda peer: median(_figures(peer, clients)), default=None)


def _ratio(ours: Standing, theirs: Standing | None, clients: int) -> str:
    if theirs is None or clients not in ours.rounds:
        return ""
    pairs = zip(_figures(ours, clients), _figures(theirs, clients), strict=True)
    return spread([a / b for a, b in pairs])


def _latency(standing: Standing, clients: int) -> str:
    if clients not in standing.rounds:
        return ""
    p50, p99 = (median(standing.milliseconds(clients, p)) for p in (50, 99))
    return f"{p50:.1f} / {p99:.1f}" if p50 < 20 else f"{p50:.0f} / {p99:.0f}"


def _agreement(standing: Standing | None) -> str:
    return "" if standing is None or standing.agreement is None else f"{standing.agreement:.2%}"
