"""Converts one checkpoint for one peer: python -m load_tests.peers.convert MODEL FORMAT"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from load_tests.models import LLAMA_CPP, MODELS, Model
from load_tests.peers import QUIET

_FASTEMBED_GRAPH = "Xenova/all-MiniLM-L6-v2"


def onnx_fp32(model: Model, folder: Path) -> None:
    import torch

    network, example, axes = _for_export(model, folder)
    program = torch.onnx.export(network, kwargs=example, dynamic_shapes=axes, verbose=False)
    program.save(folder / "model.onnx", external_data=False)


def fused_fp32(model: Model, folder: Path) -> None:
    """ONNX Runtime's optimizer finds attention only in the graphs of torch's older exporter."""
    import torch
    from onnxruntime.transformers.optimizer import optimize_model

    network, example, axes = _for_export(model, folder)
    path, config = str(folder / "model.onnx"), network.config
    names = [name for name in ("input_ids", "attention_mask", "token_type_ids") if name in example]
    torch.onnx.export(
        network, (), path, kwargs=example, input_names=names, dynamic_axes=axes, dynamo=False
    )
    fused = optimize_model(path, "bert", config.num_attention_heads, config.hidden_size)
    if not fused.get_fused_operator_statistics()["Attention"]:
        raise SystemExit(f"ONNX Runtime's optimizer found no attention in {model.name}.")
    fused.save_model_to_file(path)


def fused_int8(model: Model, folder: Path) -> None:
    _save_tokenizer(model, folder)
    _quantize_fused(_converted(model, "fused-fp32"), folder)


def _for_export(model: Model, folder: Path) -> tuple[Any, dict, dict]:
    """The network, an example of its inputs, and their free axes."""
    tokenizer, network = _save_tokenizer(model, folder), _load(model)
    texts = ["a text", "another, longer text"]
    typed = network.config.model_type == "bert"  # The other families have no token types.
    example = dict(tokenizer(texts, padding=True, return_token_type_ids=typed, return_tensors="pt"))
    return network, example, {name: {0: "batch", 1: "sequence"} for name in example}


def onnx_int8(model: Model, folder: Path) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    _save_tokenizer(model, folder)
    graph = onnx.load(_converted(model, "onnx-fp32") / "model.onnx")
    # The quantizer transposes weights, and trips on their old shapes.
    del graph.graph.value_info[:]
    quantize_dynamic(graph, folder / "model.onnx")


def openvino_fp32(model: Model, folder: Path) -> None:
    import openvino

    _save_tokenizer(model, folder)
    if model.reads_documents:  # From torch, it keeps attention as one fused operator.
        graph = openvino.convert_model(_with_fused_attention(model, folder))
    else:
        graph = openvino.convert_model(_converted(model, "onnx-fp32") / "model.onnx")
    openvino.save_model(graph, folder / "model.xml", compress_to_fp16=False)


def _with_fused_attention(model: Model, folder: Path) -> Any:
    import torch

    network, example, axes = _for_export(model, folder)
    network.set_attn_implementation("sdpa")
    free = {name: dict.fromkeys(own, torch.export.Dim.DYNAMIC) for name, own in axes.items()}
    return torch.export.export(network, (), example, dynamic_shapes=free)


def openvino_int8(model: Model, folder: Path) -> None:
    import nncf
    import openvino

    tokenizer = _save_tokenizer(model, folder)
    graph = openvino.Core().read_model(_converted(model, "openvino-fp32") / "model.xml")
    rows = [
        tokenizer(*texts, truncation=True, return_token_type_ids=True, return_tensors="np")
        for texts in _calibration_texts(model)
    ]
    feeds = [{port.any_name: row[port.any_name] for port in graph.inputs} for row in rows]
    quantized = nncf.quantize(
        graph,
        nncf.Dataset(feeds),
        subset_size=len(feeds),
        model_type=nncf.ModelType.TRANSFORMER,
    )
    openvino.save_model(quantized, folder / "model.xml", compress_to_fp16=False)


def ctranslate2(model: Model, folder: Path, quantization: str) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(model.source).convert(str(folder), quantization=quantization, force=True)
    _save_tokenizer(model, folder)
    head = {}
    if model.task != "embedding":
        network = _load(model)
        weights = network.state_dict().items()
        head = {k: v.numpy() for k, v in weights if not k.startswith(network.base_model_prefix)}
    np.savez(folder / "head.npz", **head)


def fastembed_fp32(model: Model, folder: Path) -> None:
    """The hub's traced graph, whose attention ONNX Runtime's optimizer can fuse."""
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.optimizer import optimize_model

    _save_for_fastembed(model, folder)
    fused = optimize_model(hf_hub_download(_FASTEMBED_GRAPH, "onnx/model.onnx"))
    fused.save_model_to_file(str(folder / "model.onnx"))


def fastembed_int8(model: Model, folder: Path) -> None:
    _save_for_fastembed(model, folder)
    _quantize_fused(_converted(model, "fastembed-fp32"), folder)


def _quantize_fused(source: Path, folder: Path) -> None:
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic

    # Shape inference does not know the fused operators.
    options = {"DefaultTensorType": TensorProto.FLOAT}
    quantize_dynamic(source / "model.onnx", folder / "model.onnx", extra_options=options)


def gguf(model: Model, folder: Path, kind: str) -> None:
    source = folder / "source"  # Saved again, since the converter refuses a masked LM's head.
    _save_tokenizer(model, source)
    _load(model).save_pretrained(source)
    flags = [f"--outtype={kind}", f"--outfile={folder / 'model.gguf'}"]
    subprocess.run(
        [sys.executable, LLAMA_CPP / "convert_hf_to_gguf.py", source, *flags], check=True
    )
    shutil.rmtree(source)


def _save_for_fastembed(model: Model, folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    _save_tokenizer(model, folder)
    for name in ("config.json", "special_tokens_map.json"):
        shutil.copyfile(hf_hub_download(_FASTEMBED_GRAPH, name), folder / name)


def _save_tokenizer(model: Model, folder: Path) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model.source, model_max_length=model.max_length)
    tokenizer.save_pretrained(folder)
    return tokenizer


def _load(model: Model) -> Any:
    import transformers

    config = transformers.AutoConfig.from_pretrained(model.source)
    name = "AutoModel" if model.task == "embedding" else config.architectures[0]
    network = getattr(transformers, name).from_pretrained(model.source, attn_implementation="eager")
    if hasattr(network, "pooler") and model.task == "embedding":
        network.pooler = None  # The mean is taken instead.
    return network.eval()


def _calibration_texts(model: Model) -> list[tuple[str, ...]]:
    """From Berth's built-in sample, which Berth's own int8 is calibrated on."""
    from berth.exporter.checks.sample import built_in_texts
    from load_tests.loads import with_hypotheses, with_masks

    sample = built_in_texts()
    opinions, passages = sample["opinions"] + sample["news"], sample["passages"]
    if model.task in ("question_answering", "regression"):
        # Four passages are about as long as one of SQuAD's.
        fours = [passages[start : start + 4] for start in range(0, len(passages), 4)]
        return [
            (question, " ".join(part["text"] for part in four))
            for four in fours
            for asked in four
            for question in asked["questions"]
        ]
    if model.name == "deberta":
        return [tuple(pair.values()) for pair in with_hypotheses(opinions)]
    texts = opinions + [part["text"] for part in passages]
    return [(text,) for text in (with_masks(texts) if model.task == "fill_mask" else texts)]


_CONVERTERS = {
    "onnx-fp32": onnx_fp32,
    "onnx-int8": onnx_int8,
    "fused-fp32": fused_fp32,
    "fused-int8": fused_int8,
    "openvino-fp32": openvino_fp32,
    "openvino-int8": openvino_int8,
    "ctranslate2-fp32": lambda model, folder: ctranslate2(model, folder, "float32"),
    "ctranslate2-int8": lambda model, folder: ctranslate2(model, folder, "int8"),
    "fastembed-fp32": fastembed_fp32,
    "fastembed-int8": fastembed_int8,
    "gguf-fp32": lambda model, folder: gguf(model, folder, "f32"),
    "gguf-int8": lambda model, folder: gguf(model, folder, "q8_0"),
}


def _converted(model: Model, name: str) -> Path:
    folder = model.folder / name
    if not folder.exists():
        # Renamed at the end, so that an interrupted conversion is not taken for a whole one.
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        _CONVERTERS[name](model, partial)
        partial.rename(folder)
    return folder


if __name__ == "__main__":
    os.environ.update(QUIET)
    _converted(MODELS[sys.argv[1]], sys.argv[2])
