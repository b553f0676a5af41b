"""A converted checkpoint with the usual code around it: tokenize, pad, run and decode."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers import Encoding, Tokenizer

from load_tests.models import Model
from load_tests.peers.engines import Engine

_TOP_K = 5
_LONGEST_ANSWER = 30


@dataclass(frozen=True)
class Row:
    texts: tuple[str, ...]
    encoding: Encoding

    def __len__(self) -> int:
        return len(self.encoding)


class StockModel:
    def __init__(self, model: Model, folder: Path, engine: Engine) -> None:
        self._engine, self._task = engine, model.task
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.enable_truncation(model.max_length)
        self._tokenizer.no_padding()
        self._decode = getattr(self, f"_{model.task}")

    def encode(self, item: str | dict[str, str]) -> Row:
        texts = (item,) if isinstance(item, str) else tuple(item.values())
        return Row(texts, self._tokenizer.encode(*texts))

    def predict(self, rows: list[Row]) -> list[dict]:
        ids, types, mask = np.zeros((3, len(rows), max(map(len, rows))), np.int64)
        for index, row in enumerate(rows):
            real = index, slice(len(row))
            ids[real], types[real], mask[real] = row.encoding.ids, row.encoding.type_ids, 1
        feeds = {"input_ids": ids, "token_type_ids": types, "attention_mask": mask}
        if self._task == "fill_mask":
            feeds["mask_positions"] = np.array([_mask_position(row) for row in rows])
        outputs = self._engine(feeds)
        return [self._decode(*parts) for parts in zip(rows, *outputs, strict=True)]

    def _classification(self, _row, logits) -> dict:
        return {"answer": int(logits.argmax()), "scores": _softmax(logits).tolist()}

    def _regression(self, _row, logits) -> dict:
        return {"answer": float(logits[0])}

    def _embedding(self, row, hidden) -> dict:
        mean = hidden[: len(row)].mean(axis=0)
        return {"answer": (mean / np.linalg.norm(mean)).tolist()}

    def _question_answering(self, row, starts, ends) -> dict:
        context = np.flatnonzero([side == 1 for side in row.encoding.sequence_ids])
        spans = np.outer(_softmax(starts[context]), _softmax(ends[context]))
        spans = np.tril(np.triu(spans), _LONGEST_ANSWER - 1)
        first, last = context[list(np.unravel_index(spans.argmax(), spans.shape))]
        offsets = row.encoding.offsets
        text = row.texts[1][offsets[first][0] : offsets[last][1]]
        return {"answer": text, "score": float(spans.max())}

    def _fill_mask(self, row, logits) -> dict:
        # A head in numpy decodes only the mask. A stock graph decodes every token.
        probabilities = _softmax(logits if logits.ndim == 1 else logits[_mask_position(row)])
        best = np.argpartition(-probabilities, _TOP_K)[:_TOP_K]
        return {"answer": int(probabilities.argmax()), "scores": probabilities[best].tolist()}


def _mask_position(row: Row) -> int:
    return row.encoding.tokens.index("[MASK]")


def _softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max())
    return powers / powers.sum()
