"""A checkpoint exported by torch, with the usual code around it."""

from pathlib import Path

import numpy as np
import onnxruntime as ort
from tokenizers import Tokenizer

_TOP_K = 5
_LONGEST_ANSWER = 30


class StockModel:
    def __init__(self, graph: Path, task: str, threads: int) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = ort.InferenceSession(graph, options)
        self._tokenizer = Tokenizer.from_file(str(graph.with_name("tokenizer.json")))
        self._tokenizer.enable_truncation(512)
        self._tokenizer.enable_padding()
        self._decode = getattr(self, f"_{task}")

    def predict(self, items: list) -> list[dict]:
        texts = [i if isinstance(i, str) else (i["question"], i["context"]) for i in items]
        encodings = self._tokenizer.encode_batch(texts)
        feeds = {
            "input_ids": np.array([encoding.ids for encoding in encodings]),
            "attention_mask": np.array([encoding.attention_mask for encoding in encodings]),
        }
        outputs = self._session.run(None, feeds)
        return [self._decode(*row) for row in zip(items, encodings, *outputs, strict=True)]

    def _classification(self, _item, _encoding, logits) -> dict:
        return {"answer": int(logits.argmax()), "scores": _softmax(logits).tolist()}

    def _question_answering(self, item, encoding, starts, ends) -> dict:
        context = np.flatnonzero([side == 1 for side in encoding.sequence_ids])
        spans = np.outer(_softmax(starts[context]), _softmax(ends[context]))
        spans = np.tril(np.triu(spans), _LONGEST_ANSWER - 1)
        first, last = context[list(np.unravel_index(spans.argmax(), spans.shape))]
        text = item["context"][encoding.offsets[first][0] : encoding.offsets[last][1]]
        return {"answer": text, "score": float(spans.max())}

    def _fill_mask(self, _item, encoding, logits) -> dict:
        probabilities = _softmax(logits[encoding.tokens.index("[MASK]")])
        best = np.argpartition(-probabilities, _TOP_K)[:_TOP_K]
        return {"answer": int(probabilities.argmax()), "scores": probabilities[best].tolist()}


def _softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max())
    return powers / powers.sum()
