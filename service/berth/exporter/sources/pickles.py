"""Reads pytorch_model.bin. A pickle can run code, so only tensors are allowed."""

import pickle
import warnings
from pathlib import Path

import torch
from transformers.utils.import_utils import check_torch_load_is_safe

from berth.errors import BerthError, first_line


def read_pickle(path: Path) -> dict[str, torch.Tensor]:
    try:
        check_torch_load_is_safe()  # Before torch 2.6, weights_only could be got around.
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # torch's own message advises loading it unsafely.
        raise BerthError(
            f"{path} is damaged, or holds more than tensors, and Berth runs no code from a "
            "checkpoint. Download it again, or have it saved as safetensors."
        ) from error
    except Exception as error:
        raise BerthError(
            f"{path} cannot be read ({first_line(error)}). Download or save it again."
        ) from error
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(value, torch.Tensor) for name, value in content.items()
    ):
        raise BerthError(f"{path} is not a model's weights. Save the model with save_pretrained.")
    return content
