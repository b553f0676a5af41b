"""Real DeBERTa-v3, ModernBERT, MPNet and Llama weights, on ragged rows past windows and buckets."""

import shutil

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from berth.exporter.checks.sample import built_in_texts
from tests.support.foreign import run_texts
from tests.support.oracle import Oracle
from tests.support.parity import TOLERANCE
from tests.support.serving import export_to, open_engine, predictor

pytestmark = pytest.mark.hub

WORDS = " ".join(passage["text"] for passage in built_in_texts()["passages"]).split() * 3


@pytest.mark.parametrize(
    ("source", "task", "length"),
    [
        ("answerdotai/ModernBERT-base", "fill_mask", 8192),
        ("cross-encoder/nli-deberta-v3-small", "classification", 512),
        ("sentence-transformers/all-mpnet-base-v2", "embedding", 384),
    ],
)
def test_outputs_equal_transformers(repo, monkeypatch, source, task, length):
    # Export's own comparison with transformers would repeat the one below.
    monkeypatch.setattr("berth.exporter.converters.direct.is_installed", lambda _: False)
    export_to(repo, source, name="model")
    middle = "[MASK]" if task == "fill_mask" else "and"
    batches = [
        [" ".join([*WORDS[: n // 2], middle, *WORDS[n // 2 : n]]) for n in counts]
        for counts in ([3, 30, 110, 200], [560])
    ]
    with open_engine(repo, threads=1) as engine:
        model = engine.catalog.find("model")
        assert (model.manifest.layout, model.manifest.limits.max_length) == ("unpadded", length)
        actual = [row for texts in batches for row in run_texts(model, [(t, None) for t in texts])]
    shutil.rmtree(repo)
    oracle, texts = Oracle(source, task), [text for texts in batches for text in texts]
    if task == "embedding":
        expected = oracle.embeddings(texts)
    else:
        runs = [oracle.run(text, None, length) for text in texts]
        mask = oracle.tokenizer.mask_token_id
        expected = [
            o.logits[e.input_ids == mask] if task == "fill_mask" else o.logits[0] for e, o in runs
        ]
    errors = [
        np.abs(ours - np.asarray(theirs)).max()
        for ours, theirs in zip(actual, expected, strict=True)
    ]
    assert max(errors) < TOLERANCE


def test_a_llama_embedder_equals_sentence_transformers_on_every_backend(repo, monkeypatch):
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    monkeypatch.setattr("berth.exporter.converters.direct.is_installed", lambda _: False)
    export_to(repo, source, name="model", task="embedding")
    texts = [" ".join(WORDS[:count]) for count in (0, 3, 30, 160)]
    theirs = SentenceTransformer(source, device="cpu", model_kwargs={"dtype": "float32"})
    expected = theirs.encode(texts, normalize_embeddings=True, batch_size=1)
    for backend in ("auto", "onnxruntime", "openvino", "torch"):
        with open_engine(repo, backend=backend, device="cpu", threads=1) as engine:
            predict = predictor(engine, "model")
            results = predict(texts, normalize=True) + predict(texts[1], normalize=True)
        actual = [result["embedding"] for result in results]
        assert np.abs(actual - expected[[0, 1, 2, 3, 1]]).max() < TOLERANCE
    shutil.rmtree(repo)
