"""The memory that one request of 8,192 tokens adds to a server, on a model of 16 heads."""

from pathlib import Path

from load_tests import models, report
from load_tests.contenders import berth_serving
from load_tests.driver import drive
from load_tests.processes import started


def _megabytes(pid: int, key: str) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith(key))


def main() -> None:
    models.prepare_random()
    rows = []
    for precision, flags in {"fp32": [], "int8": ["--min-agreement=0"]}.items():
        name, source = f"wide-bert-{precision}", str(models.RANDOM / "wide-bert")
        models.export_for_berth(source, name, f"--precision={precision}", *flags)
        with started(berth_serving(name, "classification", name), "A first text.") as server:
            Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # The peak starts anew.
            before = _megabytes(server.pid, "VmRSS")
            run = drive(server, ["tide " * 9000], clients=1)
            added = {key: _megabytes(server.pid, key) - before for key in ("VmHWM", "VmRSS")}
        rows.append(
            {
                "Precision": precision,
                "Tokens": str(run.replies[0]["usage"]["tokens"]),
                "Seconds": f"{run.seconds:.1f}",
                "MB added at the peak": f"{added['VmHWM']:.0f}",
                "MB kept afterwards": f"{added['VmRSS']:.0f}",
            }
        )
    report.print_table("one long row", rows)


if __name__ == "__main__":
    main()
