"""Exports each task's checkpoint for Berth and for the peers, once."""

import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

WORKSPACE = Path("build/bench")
REPOSITORY = WORKSPACE / "repo"
RANDOM = WORKSPACE / "random"

SOURCES = {
    "classification": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "question_answering": "distilbert/distilbert-base-cased-distilled-squad",
    "fill_mask": "distilbert/distilbert-base-uncased",
}
# Random weights and a real vocabulary: for what the gateway itself costs.
_TINY_HEADS = {
    "gateway-fp32": ("SequenceClassification", {}),
    "tiny-nli": ("SequenceClassification", {"id2label": {0: "contradiction", 1: "entailment"}}),
    "tiny-answers": ("QuestionAnswering", {}),
    "tiny-masks": ("MaskedLM", {}),
    "tiny-entities": ("TokenClassification", {"num_labels": 9}),
}
# BERTs of real width that take long rows: heads, and layers.
_LONG_SHAPES = {"long-bert": (12, 6), "wide-bert": (16, 3)}


@dataclass(frozen=True)
class Stock:
    fp32: Path
    int8: Path


def export_for_berth(source: str, name: str, *flags: str) -> None:
    command = [sys.executable, "-m", "berth", "export", source, "--if-changed", *flags]
    subprocess.run([*command, f"--name={name}", f"--repo={REPOSITORY}"], check=True)


def stock_graphs(task: str) -> Stock:
    folder = WORKSPACE / "stock" / task
    return Stock(folder / "fp32.onnx", folder / "int8.onnx")


def prepare(task: str) -> None:
    if task == "gateway":
        prepare_tiny(["gateway-fp32"])
        return
    for precision in ("fp32", "int8"):
        export_for_berth(SOURCES[task], f"{task}-{precision}", f"--precision={precision}")
    if not stock_graphs(task).int8.exists():
        _in_another_process(task)


def prepare_tiny(names: Iterable[str] = _TINY_HEADS) -> None:
    for name in names:
        if not (WORKSPACE / "tiny" / name).exists():
            _in_another_process("tiny")
        export_for_berth(str(WORKSPACE / "tiny" / name), name)


def prepare_random() -> None:
    if not RANDOM.exists():
        _in_another_process("random")


def _in_another_process(task: str) -> None:
    """So that the process that drives the load never holds torch."""
    subprocess.run([sys.executable, "-m", __name__, task], check=True)


def _save_tiny_models() -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SOURCES["classification"])
    for name, (head, options) in _TINY_HEADS.items():
        config = transformers.DistilBertConfig(
            dim=16, hidden_dim=32, n_layers=1, n_heads=2, **options
        )
        for part in (getattr(transformers, f"DistilBertFor{head}")(config), tokenizer):
            part.save_pretrained(WORKSPACE / "tiny" / name)


def _save_random_models() -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(
        SOURCES["classification"], model_max_length=8192
    )
    for name, (heads, layers) in _LONG_SHAPES.items():
        config = transformers.BertConfig(
            hidden_size=64 * heads,
            intermediate_size=256 * heads,
            num_attention_heads=heads,
            num_hidden_layers=layers,
            max_position_embeddings=8192,
        )
        for part in (transformers.BertForSequenceClassification(config), tokenizer):
            part.save_pretrained(RANDOM / name)


def _export_with_torch(task: str) -> None:
    import onnx
    import torch
    import transformers
    from onnxruntime.quantization import quantize_dynamic

    graphs, source = stock_graphs(task), SOURCES[task]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.save_pretrained(graphs.fp32.parent)
    model_class = getattr(
        transformers, transformers.AutoConfig.from_pretrained(source).architectures[0]
    )
    model = model_class.from_pretrained(source, attn_implementation="eager").eval()
    texts = ["a text", "another, longer text"]
    example = dict(tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="pt"))
    axes = dict.fromkeys(example, {0: "batch", 1: "sequence"})  # noqa: RUF024
    program = torch.onnx.export(model, kwargs=example, dynamic_shapes=axes, verbose=False)
    program.save(graphs.fp32, external_data=False)
    graph = onnx.load(graphs.fp32)
    del graph.graph.value_info[
        :
    ]  # The quantizer transposes weights, and trips on their old shapes.
    quantize_dynamic(graph, graphs.int8)


if __name__ == "__main__":
    savers = {"tiny": _save_tiny_models, "random": _save_random_models}
    savers.get(sys.argv[1], lambda: _export_with_torch(sys.argv[1]))()
