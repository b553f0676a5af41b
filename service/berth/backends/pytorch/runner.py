"""Runs a plan on the CPU. `cuda.py` does the same on a GPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from berth.backends.base import Floats
from berth.backends.pytorch.batch import Batch, Packed
from berth.backends.pytorch.plan import Plan

Finish = Callable[[Tensor], Tensor]
"""Selects the part of a plan's output that is copied to the host."""


class PlanRunner:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def run(self, packed: Packed, dtype: torch.dtype, finish: Finish) -> Floats:
        buffer = torch.empty(packed.shape.size, dtype=torch.int32)
        packed.write(buffer.numpy(), packed.shape)
        return finish(self.plan.run(Batch.of(buffer, packed.shape, dtype))).numpy()
