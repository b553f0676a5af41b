"""sentence-transformers or the gliner package behind FastAPI, on torch or on ONNX Runtime.

The ONNX backend of sentence-transformers 6 cannot be installed, since its optimum-onnx needs
transformers 4. So this does what that backend does: it exports the encoder with torch, and puts an
ONNX Runtime session in its place.
"""

import argparse
import asyncio
import json
import queue
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from load_tests.models import SOURCES, WORKSPACE
from load_tests.peers.workers import Workers

FOLDER = WORKSPACE / "retrieval"
COLBERT, DECODER = "colbert-ir/colbertv2.0", "HuggingFaceTB/SmolLM2-135M-Instruct"
ENTITY_LABELS = ["person", "organization", "location", "email", "date"]
_SENTENCES = [
    "Ada Moreno left the bank in Lisbon last May, and has not answered our letters since.",
    "A warm, funny film that never quite decides what it wants to be.",
]
_ENTITIES_PER_SENTENCE = 2

Predict = Callable[[list[Any]], list[Any]]


def entity_threshold() -> float:
    return json.loads((FOLDER / "gliner-threshold.json").read_text())


def _sentence_model(model: str) -> Any:
    from sentence_transformers import MultiVectorEncoder, SentenceTransformer

    if model == "colbert":
        return MultiVectorEncoder(COLBERT, device="cpu")
    return SentenceTransformer(str(FOLDER / "decoder"), device="cpu")


def _save_decoder() -> None:
    """In fp32, with last-token pooling, and with no chat template, so that all read the same."""
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    folder = FOLDER / "decoder"
    tokenizer = transformers.AutoTokenizer.from_pretrained(DECODER, chat_template=None)
    network = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)
    for part in (tokenizer, network):
        part.save_pretrained(folder)
    encoder = modules.Transformer(str(folder))
    pooling = modules.Pooling(network.config.hidden_size, "lasttoken")
    SentenceTransformer(modules=[encoder, pooling, modules.Normalize()]).save(str(folder))
    network.save_pretrained(folder)  # llama.cpp converts only a language model.


def _save_gliner() -> None:
    """gliner_small's shape, with a random head and a threshold that a few spans pass."""
    import torch
    from gliner import GLiNER, GLiNERConfig

    torch.manual_seed(0)
    model = GLiNER.from_config(GLiNERConfig(model_name=SOURCES["deberta"], hidden_size=512)).eval()
    model.save_pretrained(FOLDER / "gliner", safe_serialization=True)
    found = model.inference(_SENTENCES, ENTITY_LABELS, threshold=0)
    scores = sorted((entity["score"] for entities in found for entity in entities), reverse=True)
    threshold = scores[min(_ENTITIES_PER_SENTENCE * len(_SENTENCES), len(scores) - 1)]
    (FOLDER / "gliner-threshold.json").write_text(json.dumps(threshold))


def _export(model: str, folder: Path) -> None:
    import torch

    if model == "gliner":
        from gliner import GLiNER

        GLiNER.from_pretrained(str(FOLDER / "gliner")).export_to_onnx(folder)
        return
    encoder = _sentence_model(model)[0]
    example = encoder.tokenizer(_SENTENCES, padding=True, return_tensors="pt")
    example = {name: example[name] for name in ("input_ids", "attention_mask")}
    encoder.model.config.use_cache = False
    axes = {name: {0: "batch", 1: "sequence"} for name in example}
    program = torch.onnx.export(encoder.model.eval(), kwargs=example, dynamic_shapes=axes)
    program.save(folder / "model.onnx", external_data=False)


def _prepare(model: str) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    if (folder := FOLDER / f"{model}-onnx").exists():
        return
    shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
    partial.mkdir(parents=True)
    {"decoder": _save_decoder, "gliner": _save_gliner}.get(model, lambda: None)()
    _export(model, partial)
    graph = onnx.load(partial / "model.onnx")
    del graph.graph.value_info[:]  # The quantizer trips on the old shapes of what it transposes.
    quantize_dynamic(graph, partial / "int8.onnx")
    partial.rename(folder)


def _on_onnx_runtime(encoder: Any, graph: Path, options: Any) -> None:
    import onnxruntime
    import torch
    from transformers.modeling_outputs import BaseModelOutput

    session = onnxruntime.InferenceSession(graph, options)

    def forward(input_ids: Any, attention_mask: Any, **_: Any) -> BaseModelOutput:
        feeds = {"input_ids": input_ids.numpy(), "attention_mask": attention_mask.long().numpy()}
        return BaseModelOutput(torch.from_numpy(session.run(None, feeds)[0]))

    encoder.model.forward = forward
    for parameter in encoder.model.parameters():
        parameter.data = torch.empty(0)


def _load(model: str, engine: str, threads: int) -> Predict:
    import onnxruntime

    options, folder = onnxruntime.SessionOptions(), FOLDER / f"{model}-onnx"
    options.intra_op_num_threads = threads
    graph = {"onnx-fp32": "model.onnx", "onnx-int8": "int8.onnx"}.get(engine)
    if model == "gliner":
        from gliner import GLiNER

        runtime = {"load_onnx_model": True, "onnx_model_file": graph, "session_options": options}
        finder = GLiNER.from_pretrained(
            str(folder if graph else FOLDER / "gliner"), **runtime if graph else {}
        )
        threshold = entity_threshold()
        return lambda texts: [
            [[entity["start"], entity["end"], entity["label"]] for entity in entities]
            for entities in finder.inference(
                texts, ENTITY_LABELS, threshold=threshold, batch_size=len(texts)
            )
        ]
    loaded = _sentence_model(model)
    if graph:
        _on_onnx_runtime(loaded[0], folder / graph, options)
    if model == "decoder":
        return lambda texts: loaded.encode(texts, batch_size=len(texts)).tolist()

    def scores(item: Any) -> list[float]:
        documents = loaded.encode_document(item["documents"], batch_size=1)
        return loaded.similarity(loaded.encode_query([item["query"]]), documents)[0].tolist()

    return lambda items: list(map(scores, items))


def _serve(arguments: argparse.Namespace) -> None:
    import torch
    import uvicorn
    from fastapi import FastAPI

    torch.set_num_threads(arguments.threads)
    # A copy for each run, since the libraries change their tokenizer's settings in each call.
    idle: queue.SimpleQueue[Predict] = queue.SimpleQueue()
    for _ in range(arguments.runs):
        idle.put(_load(arguments.model, arguments.engine, arguments.threads))

    def predict(items: list[Any]) -> list[Any]:
        own = idle.get()
        try:
            return own(items)
        finally:
            idle.put(own)

    app, workers = FastAPI(), Workers(predict, arguments.runs, arguments.batch)

    @app.post("/predict")
    async def answer(body: dict) -> dict:
        return {"answer": await asyncio.wrap_future(*workers.submit([body["inputs"]]))}

    uvicorn.run(app, host="127.0.0.1", port=arguments.port, log_level="warning", access_log=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["decoder", "colbert", "gliner"])
    parser.add_argument("--prepare", action="store_true", help="make its files, and stop")
    parser.add_argument("--engine", choices=["torch", "onnx-fp32", "onnx-int8"], default="torch")
    parser.add_argument("--runs", type=int, default=1, help="inferences at once")
    parser.add_argument("--threads", type=int, default=1, help="threads for each")
    parser.add_argument("--batch", type=int, default=0, help="characters; 0 runs texts one by one")
    parser.add_argument("--port", type=int)
    arguments = parser.parse_args()
    if arguments.prepare:
        _prepare(arguments.model)
    else:
        _serve(arguments)


if __name__ == "__main__":
    main()
