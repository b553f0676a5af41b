"""Serves the repository on loopback and runs the locustfile against it. Flags go to locust."""

import subprocess
import sys
from pathlib import Path

from load_tests.contenders import Contender
from load_tests.models import WORKSPACE
from load_tests.processes import free_port, started


def main() -> None:
    WORKSPACE.mkdir(parents=True, exist_ok=True)
    grpc_port = free_port()
    command = [sys.executable, "-m", "berth", "serve", f"--grpc-port={grpc_port}", "--http-port"]
    berth = Contender("Berth", command, route="/v1/fill-mask")
    with started(berth, "[MASK]") as server, server.awake():
        locust = [sys.executable, "-m", "locust", "-f", Path(__file__).with_name("locustfile.py")]
        bounds = ["--users=8", "--spawn-rate=8", "--run-time=30s", "--stop-timeout=30"]
        host = f"--host={server.url.removesuffix(berth.route)}"
        sys.exit(
            subprocess.call(
                [
                    *locust,
                    "--headless",
                    "--only-summary",
                    *bounds,
                    *sys.argv[1:],
                    host,
                    f"--grpc-port={grpc_port}",
                ]
            )
        )


if __name__ == "__main__":
    main()
