"""The peak memory of exporting a random bf16 model of Qwen3-Embedding-0.6B's shape."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time

from load_tests import models, report
from load_tests.peers.own_libraries import DECODER

_FOLDER = models.WORKSPACE / "qwen3-0.6b"
_SHAPE = {
    "vocab_size": 151_669,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 32_768,
    "tie_word_embeddings": True,
}


def _save() -> None:
    import torch
    import transformers

    config = transformers.Qwen3Config(**_SHAPE)
    network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        DECODER, chat_template=None, model_max_length=config.max_position_embeddings
    )
    for part in (network, tokenizer):
        part.save_pretrained(_FOLDER)
    (_FOLDER / "parameters.json").write_text(json.dumps(network.num_parameters()))


def _export(precision: str) -> dict[str, str]:
    repository = models.WORKSPACE / "qwen3-repo"
    shutil.rmtree(repository, ignore_errors=True)
    flags = ["--task=embedding", f"--repo={repository}", f"--precision={precision}"]
    flags += ["--min-agreement=0"] * (precision != "fp32")
    begun = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "berth", "export", _FOLDER, *flags])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"the export in {precision} failed.")
    peak, size = 1024 * usage.ru_maxrss, 4 * json.loads((_FOLDER / "parameters.json").read_text())
    return {
        "Precision": precision,
        "Seconds": f"{time.perf_counter() - begun:.0f}",
        "Peak RSS, GB": f"{peak / 1e9:.1f}",
        "Of the fp32 size": f"{peak / size:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16", "int8"])
    precisions = parser.parse_args().precisions
    if not (_FOLDER / "parameters.json").exists():  # Apart, or its memory would count as export's.
        subprocess.run(
            [sys.executable, "-c", f"import {__spec__.name} as m; m._save()"], check=True
        )
    report.print_table("Exporting 0.6 billion parameters", list(map(_export, precisions)))


if __name__ == "__main__":
    main()
