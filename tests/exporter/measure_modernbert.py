"""Holds the exported ModernBERT-base against transformers. Its export is too slow for a test.

berth export answerdotai/ModernBERT-base
python -m tests.exporter.measure_modernbert model_repo
"""

import sys
from pathlib import Path

import numpy as np
import torch

from berth.exporter.checks.sample import built_in_texts
from tests.support.foreign import run_texts
from tests.support.oracle import Oracle
from tests.support.serving import open_engine

# Local attention spans 128 tokens.
BATCHES_IN_WORDS = [[3], [5, 12, 30, 60, 110], [140, 330], [800]]


def main(repository):
    words = " ".join(passage["text"] for passage in built_in_texts()["passages"]).split() * 3
    oracle = Oracle("answerdotai/ModernBERT-base", "fill_mask")
    with open_engine(repository, "ModernBERT-base", threads=1) as engine:
        model = engine.catalog.find("ModernBERT-base")
        for counts in BATCHES_IN_WORDS:
            texts = [
                " ".join([*words[: count // 2], "[MASK]", *words[count // 2 + 1 : count]])
                for count in counts
            ]
            outputs = run_texts(model, [(text, None) for text in texts])
            for text, actual in zip(texts, outputs, strict=True):
                encoded, output = oracle.run(text)
                expected = output.logits[encoded.input_ids == oracle.tokenizer.mask_token_id]
                logits = np.abs(actual - expected.numpy()).max()
                shares = (torch.tensor(actual).softmax(-1) - expected.softmax(-1)).abs().max()
                print(
                    f"batch of {len(texts)}, {encoded.input_ids.shape[1]} tokens: logits differ by "
                    f"{logits:.1e} of {expected.abs().max():.0f}, probabilities by {shares:.1e}"
                )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
