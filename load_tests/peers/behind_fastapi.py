"""One text at a time behind FastAPI: stock ONNX, the transformers pipeline, or nothing at all."""

import argparse
import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel


class Body(BaseModel):
    inputs: str | dict[str, str]


def stock(model: str, task: str, threads: int) -> Callable:
    from load_tests.peers.stock_model import StockModel

    loaded = StockModel(Path(model), task, threads)
    return lambda item: loaded.predict([item])[0]


def pipeline(model: str, task: str, threads: int) -> Callable:
    import torch
    import transformers

    torch.set_num_threads(threads)
    if task == "fill_mask":
        fill = transformers.pipeline("fill-mask", model)
        return lambda text: {"answer": fill(text)[0]["token"]}
    classify = transformers.pipeline("text-classification", model, truncation=True)
    return lambda text: {"answer": classify.model.config.label2id[classify(text)[0]["label"]]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["stock", "pipeline", "bare"])
    parser.add_argument("--model")
    parser.add_argument("--task")
    parser.add_argument("--runs", type=int, default=1, help="inferences at once")
    parser.add_argument("--threads", type=int, default=1, help="threads for each")
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    load = {"stock": stock, "pipeline": pipeline}.get(arguments.kind)
    predict = load and load(arguments.model, arguments.task, arguments.threads)
    app, pool = FastAPI(), ThreadPoolExecutor(arguments.runs)

    @app.post("/predict")
    async def answer(body: Body) -> dict:
        if predict is None:
            return {"answer": 0}
        return await asyncio.get_running_loop().run_in_executor(pool, predict, body.inputs)

    uvicorn.run(app, host="127.0.0.1", port=arguments.port, log_level="warning", access_log=False)


if __name__ == "__main__":
    main()
