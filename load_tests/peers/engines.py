"""Each peer's runtime, as a function from padded ids to the model's outputs."""

import os
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

Feeds = dict[str, np.ndarray]
Engine = Callable[[Feeds], list[np.ndarray]]


def onnx(folder: Path, task: str, runs: int, threads: int) -> Engine:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    names = [port.name for port in session.get_inputs()]
    return lambda feeds: session.run(None, {name: feeds[name] for name in names})


def openvino(folder: Path, task: str, runs: int, threads: int) -> Engine:
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY" if runs == 1 else "THROUGHPUT",
        "NUM_STREAMS": str(runs),
        "INFERENCE_NUM_THREADS": runs * threads,
    }
    core = openvino.Core()
    graph = core.read_model(folder / "model.xml")
    # Where the CPU has bf16, that is the default. It is not fp32, but int8 is faster with it.
    if not any(node.get_type_name() == "FakeQuantize" for node in graph.get_ops()):
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    compiled = core.compile_model(graph, "CPU", settings)
    names, own = [port.any_name for port in compiled.inputs], threading.local()

    def run(feeds: Feeds) -> list[np.ndarray]:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        inputs = {name: feeds[name] for name in names}
        return list(own.request.infer(inputs, share_inputs=True, share_outputs=True).values())

    return run


def ctranslate2(folder: Path, task: str, runs: int, threads: int) -> Engine:
    """It runs only the encoder, so the head is in numpy."""
    # Its AVX-512 kernels are used only on request, and are about a tenth faster.
    if "avx512bw" in Path("/proc/cpuinfo").read_text():
        os.environ.setdefault("CT2_FORCE_CPU_ISA", "AVX512")
    from ctranslate2 import Encoder

    encoder = Encoder(str(folder), inter_threads=runs, intra_threads=threads)
    head = dict(np.load(folder / "head.npz"))

    def linear(name: str, values: np.ndarray) -> np.ndarray:
        return values @ head[f"{name}.weight"].T + head[f"{name}.bias"]

    def run(feeds: Feeds) -> list[np.ndarray]:
        lengths = feeds["attention_mask"].sum(axis=1)
        ids, types = (
            [row[:length].tolist() for row, length in zip(feeds[name], lengths, strict=True)]
            for name in ("input_ids", "token_type_ids")
        )
        # DistilBERT has no token types. BERT's are zeros unless they are given.
        output = encoder.forward_batch(ids, token_type_ids=types if task == "regression" else None)
        hidden = np.array(output.last_hidden_state)
        if task == "classification":
            return [linear("classifier", np.maximum(linear("pre_classifier", hidden[:, 0]), 0))]
        if task == "regression":
            return [linear("classifier", np.array(output.pooler_output))]
        if task == "question_answering":
            return list(linear("qa_outputs", hidden).transpose(2, 0, 1))
        if task == "fill_mask":
            masks = hidden[np.arange(len(hidden)), feeds["mask_positions"]]
            normed = _layer_norm(_gelu(linear("vocab_transform", masks)))
            normed = normed * head["vocab_layer_norm.weight"] + head["vocab_layer_norm.bias"]
            return [linear("vocab_projector", normed)]
        return [hidden]

    return run


def _gelu(values: np.ndarray) -> np.ndarray:
    from scipy.special import erf

    return values * (1 + erf(values * 0.5**0.5)) / 2


def _layer_norm(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean(axis=-1, keepdims=True)
    return centred / np.sqrt(centred.var(axis=-1, keepdims=True) + 1e-12)


ENGINES = {"onnx": onnx, "fused": onnx, "openvino": openvino, "ctranslate2": ctranslate2}
