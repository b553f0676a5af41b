"""Stock ONNX behind LitServe, with batching and a worker for each core."""

import argparse
from pathlib import Path

import litserve

from load_tests.peers.stock_model import StockModel


class Api(litserve.LitAPI):
    def __init__(self, graph: Path, task: str, batch_size: int) -> None:
        super().__init__(max_batch_size=batch_size, batch_timeout=0.002)
        self._graph, self._task = graph, task

    def setup(self, device: str) -> None:
        self._model = StockModel(self._graph, self._task, threads=1)

    def decode_request(self, request: dict) -> object:
        return request["inputs"]

    def predict(self, items: list) -> list[dict]:
        return self._model.predict(items)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--task", required=True)
    for flag in ("--runs", "--batch-size", "--port"):
        parser.add_argument(flag, type=int, required=True)
    arguments = parser.parse_args()
    api = Api(arguments.model, arguments.task, arguments.batch_size)
    server = litserve.LitServer(api, "cpu", workers_per_device=arguments.runs, timeout=False)
    server.run(
        "127.0.0.1",
        arguments.port,
        num_api_servers=1,
        log_level="warning",
        generate_client_file=False,
    )


if __name__ == "__main__":
    main()
