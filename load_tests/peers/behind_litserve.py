"""Stock ONNX behind LitServe, with batching and a worker for each core."""

import argparse
from pathlib import Path

import litserve

from load_tests.models import MODELS, Model
from load_tests.peers import engines
from load_tests.peers.stock_model import StockModel


class Api(litserve.LitAPI):
    def __init__(self, model: Model, folder: Path, batch_size: int) -> None:
        super().__init__(max_batch_size=batch_size, batch_timeout=0.002)
        self._model, self._folder = model, folder

    def setup(self, device: str) -> None:
        engine = engines.onnx(self._folder, self._model.task, runs=1, threads=1)
        self._stock = StockModel(self._model, self._folder, engine)

    def decode_request(self, request: dict) -> object:
        return request["inputs"]

    def predict(self, items: list) -> list[dict]:
        return self._stock.predict([self._stock.encode(item) for item in items])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, required=True)
    parser.add_argument("--folder", type=Path, required=True)
    for flag in ("--runs", "--batch-size", "--port"):
        parser.add_argument(flag, type=int, required=True)
    arguments = parser.parse_args()
    api = Api(MODELS[arguments.model], arguments.folder, arguments.batch_size)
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
