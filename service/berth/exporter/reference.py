"""The checkpoint as transformers runs it. The only module of the exporter that needs torch."""

from pathlib import Path
from typing import Any

import torch
import transformers

from berth.backends.base import Feeds, Floats

_MODEL_CLASSES: dict[str, Any] = {
    "classification": transformers.AutoModelForSequenceClassification,
    "regression": transformers.AutoModelForSequenceClassification,
    "question_answering": transformers.AutoModelForQuestionAnswering,
    "fill_mask": transformers.AutoModelForMaskedLM,
}


class TransformersModel:
    """Takes and gives the same tensors as an exported graph."""

    def __init__(self, folder: Path, config: Any, task: str) -> None:
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self._model = _MODEL_CLASSES[task].from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager",  # A config may name a kernel to fetch from the hub.
            use_safetensors=True,
            local_files_only=True,
            trust_remote_code=False,
        )

    def run(self, feeds: Feeds) -> Floats:
        tensors = {name: torch.from_numpy(array) for name, array in feeds.items()}
        masks = tensors.pop("mask_positions", None)
        with torch.inference_mode():
            output = self._model(**tensors, return_dict=True)
        if "start_logits" in output:
            logits = torch.stack([output.start_logits, output.end_logits], dim=-1)
        elif masks is not None:
            logits = output.logits[torch.arange(len(masks))[:, None], masks]
        else:
            logits = output.logits
        array: Floats = logits.numpy()
        return array
