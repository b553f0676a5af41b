"""Copies a model's arrays to the device."""

import numpy as np
import torch
from torch import Tensor

from berth.model.spec import BFLOAT16, Array, Rotary


class Weights:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._shared: dict[object, Tensor] = {}
        self._arrays: list[Array] = []  # Kept, so that no other array gets their addresses.

    def copy(self, array: Array) -> Tensor:
        if array.dtype == BFLOAT16:  # torch cannot convert numpy's bfloat16.
            return self.copy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(np.array(array, order="C")).to(self.device)

    def shared(self, array: Array) -> Tensor:
        """Copies an array only once, however many layers use it, as with position tables."""
        key = (array.ctypes.data, array.shape, array.strides, array.dtype)
        if key not in self._shared:
            self._shared[key] = self.copy(array)
            self._arrays.append(array)
        return self._shared[key]

    def rope_cache(self, rotary: Rotary, max_length: int) -> Tensor:
        if rotary not in self._shared:
            self._shared[rotary] = self.copy(rotary.rope_cache(max_length))
        return self._shared[rotary]
