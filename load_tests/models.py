"""The checkpoints that are measured, and Berth's exports of them."""

import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

WORKSPACE = Path("build/bench")
REPOSITORY = WORKSPACE / "repo"
RANDOM = WORKSPACE / "random"
# A checkout, built for this CPU. Packaged builds may lack AVX, which would be no fair peer.
LLAMA_CPP = WORKSPACE / "llama.cpp"


@dataclass(frozen=True)
class Model:
    name: str
    source: str
    task: str
    max_length: int = 512
    """Every server reads this many tokens."""
    export_flags: tuple[str, ...] = ()
    int8_flags: tuple[str, ...] = ()

    @property
    def reads_documents(self) -> bool:
        return self.max_length > 512

    @property
    def folder(self) -> Path:
        """Holds the peers' conversions."""
        return WORKSPACE / "peers" / self.name


MODELS = {
    model.name: model
    for model in [
        Model(
            "classification",
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            "classification",
        ),
        Model(
            "question_answering",
            "distilbert/distilbert-base-cased-distilled-squad",
            "question_answering",
        ),
        Model("fill_mask", "distilbert/distilbert-base-uncased", "fill_mask"),
        Model("minilm", "sentence-transformers/all-MiniLM-L6-v2", "embedding", max_length=256),
        Model("reranker", "cross-encoder/ms-marco-MiniLM-L6-v2", "regression"),
        Model("deberta", "cross-encoder/nli-deberta-v3-small", "classification"),
        # As embeddings: in fill-mask the peers would decode every token, and Berth only the mask.
        Model(
            "modernbert",
            "answerdotai/ModernBERT-base",
            "embedding",
            export_flags=("--task=embedding", "--max-length=512"),
            # It was not trained to embed, and no recipe keeps the default 97%. Peers have no gate.
            int8_flags=("--min-agreement=0.9",),
        ),
        Model(
            "documents",
            "answerdotai/ModernBERT-base",
            "embedding",
            max_length=4096,
            export_flags=("--task=embedding", "--max-length=4096"),
            int8_flags=("--min-agreement=0.9",),
        ),
    ]
}
SOURCES = {name: model.source for name, model in MODELS.items()}
VARIANTS = {
    "fp32": ["--precision=fp32"],
    "int8": ["--precision=int8"],
    "recheck": ["--precision=int8", "--recheck"],
}
# Random weights and a real vocabulary: for what the gateway itself costs.
_TINY_HEADS = {
    "gateway-fp32": ("SequenceClassification", {}),
    "tiny-nli": ("SequenceClassification", {"id2label": {0: "contradiction", 1: "entailment"}}),
    "tiny-scores": ("SequenceClassification", {"num_labels": 1}),
    "tiny-answers": ("QuestionAnswering", {}),
    "tiny-masks": ("MaskedLM", {}),
    "tiny-entities": ("TokenClassification", {"num_labels": 9}),
    "tiny-vectors": ("", {"dim": 768}),
    "tiny-dense": ("", {}),
}
# BERTs of real width that take long rows: heads, and layers.
_LONG_SHAPES = {"long-bert": (12, 6), "wide-bert": (16, 3)}


def export_for_berth(source: str, name: str, *flags: str) -> None:
    command = [sys.executable, "-m", "berth", "export", source, "--if-changed", *flags]
    subprocess.run([*command, f"--name={name}", f"--repo={REPOSITORY}"], check=True)


def prepare(name: str, needs: str, again: bool = False) -> None:
    """Makes a variant of Berth's export, or a peer's format, unless it is there.

    `again` is for a change in Berth's exporter, which `--if-changed` does not notice.
    """
    if name == "gateway":
        prepare_tiny(["gateway-fp32"])
        return
    model = MODELS[name]
    if needs in VARIANTS:
        if again:
            shutil.rmtree(REPOSITORY / f"{name}-{needs}", ignore_errors=True)
        flags = [*VARIANTS[needs], *model.export_flags, *(needs != "fp32") * model.int8_flags]
        export_for_berth(model.source, f"{name}-{needs}", *flags)
    elif not (model.folder / needs).exists():
        subprocess.run([sys.executable, "-m", "load_tests.peers.convert", name, needs], check=True)


def prepare_tiny(names: Iterable[str] = _TINY_HEADS) -> None:
    for name in names:
        if not (WORKSPACE / "tiny" / name).exists():
            _in_another_process("tiny")
        flags = [] if _TINY_HEADS[name][0] else ["--task=embedding"]
        export_for_berth(str(WORKSPACE / "tiny" / name), name, *flags)


def prepare_random() -> None:
    if not RANDOM.exists():
        _in_another_process("random")


def _in_another_process(kind: str) -> None:
    """So that the process that drives the load never holds torch."""
    subprocess.run([sys.executable, "-m", __name__, kind], check=True)


def _save_tiny_models() -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SOURCES["classification"])
    for name, (head, options) in _TINY_HEADS.items():
        sizes = {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}
        config = transformers.DistilBertConfig(**sizes | options)
        kind = getattr(transformers, f"DistilBertFor{head}" if head else "DistilBertModel")
        for part in (kind(config), tokenizer):
            part.save_pretrained(WORKSPACE / "tiny" / name)
    _add_dense(WORKSPACE / "tiny" / "tiny-dense")


def _add_dense(folder: Path) -> None:
    """Gives a tiny model the wide, normalized vectors of a real embedder."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    encoder = modules.Transformer(str(folder))
    layers = [encoder, modules.Pooling(16), modules.Dense(16, 384), modules.Normalize()]
    SentenceTransformer(modules=layers, device="cpu").save(str(folder))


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


if __name__ == "__main__":
    {"tiny": _save_tiny_models, "random": _save_random_models}[sys.argv[1]]()
