"""A library behind FastAPI: an engine, fastembed, the transformers pipeline, or nothing at all."""

import argparse
import asyncio
from collections.abc import Callable
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

from load_tests.models import MODELS, Model
from load_tests.peers.engines import ENGINES
from load_tests.peers.workers import Workers

_CHARACTERS_IN_A_TOKEN = 4


class Body(BaseModel):
    inputs: str | dict[str, str]


class Query(BaseModel):
    query: str
    documents: list[str]


def pipeline(model: Model, threads: int) -> Callable:
    import torch
    import transformers

    torch.set_num_threads(threads)
    if model.task == "fill_mask":
        fill = transformers.pipeline("fill-mask", model.source)
        return lambda texts: [{"answer": fill(text)[0]["token"]} for text in texts]
    classify = transformers.pipeline("text-classification", model.source, truncation=True)
    ids = classify.model.config.label2id
    return lambda texts: [{"answer": ids[classify(text)[0]["label"]]} for text in texts]


def fastembed(model: Model, folder: Path, threads: int) -> Callable:
    from fastembed import TextEmbedding

    loaded = TextEmbedding(model.source, threads=threads, specific_model_path=str(folder))
    return lambda texts: [{"answer": vector.tolist()} for vector in loaded.embed(texts)]


def _load(arguments: argparse.Namespace) -> tuple[Callable, Workers]:
    """What turns an item into a row, and the workers that run rows."""
    model, folder, runs = MODELS[arguments.model], arguments.folder, arguments.runs
    if arguments.kind == "pipeline":
        return str, Workers(pipeline(model, arguments.threads), runs, 0)
    if arguments.kind == "fastembed":  # It tokenizes for itself, so its rows are texts.
        budget = arguments.batch_tokens * _CHARACTERS_IN_A_TOKEN
        return str, Workers(fastembed(model, folder, arguments.threads), runs, budget)
    from load_tests.peers.stock_model import StockModel

    engine = ENGINES[arguments.kind](folder, model.task, runs, arguments.threads)
    stock = StockModel(model, folder, engine)
    return stock.encode, Workers(stock.predict, runs, arguments.batch_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=[*ENGINES, "fastembed", "pipeline", "bare"])
    parser.add_argument("--model", choices=MODELS)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--runs", type=int, default=1, help="inferences at once")
    parser.add_argument("--threads", type=int, default=1, help="threads for each")
    parser.add_argument("--batch-tokens", type=int, default=0, help="0 runs rows one by one")
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    encode, workers = (None, None) if arguments.kind == "bare" else _load(arguments)
    app = FastAPI()

    @app.post("/predict")
    async def answer(body: Body) -> dict:
        if workers is None:
            return {"answer": 0}
        return await asyncio.wrap_future(*workers.submit([encode(body.inputs)]))

    @app.post("/rerank")
    async def rerank(body: Query) -> dict:
        rows = [encode({"text": body.query, "text_pair": text}) for text in body.documents]
        results = await asyncio.gather(*map(asyncio.wrap_future, workers.submit(rows)))
        return {"answer": [result["answer"] for result in results]}

    uvicorn.run(app, host="127.0.0.1", port=arguments.port, log_level="warning", access_log=False)


if __name__ == "__main__":
    main()
