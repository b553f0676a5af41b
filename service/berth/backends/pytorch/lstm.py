"""A bidirectional LSTM over each row's marked picks, as a step of a plan."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import rnn

from berth.backends.pytorch.batch import Batch
from berth.backends.pytorch.weights import Weights
from berth.model.spec import Array, Lstm


class MarkedLstm:
    """The LSTM step. It reads lengths back from the device: cuDNN needs them on the host."""

    def __init__(self, step: Lstm, weights: Weights) -> None:
        inputs, size = step.input_weight.shape[2], step.state_weight.shape[2]
        self._module = torch.nn.LSTM(inputs, size, bidirectional=True, device=weights.device)
        arrays = {
            "weight_ih": step.input_weight,
            "weight_hh": step.state_weight,
            "bias_ih": step.bias,
            "bias_hh": np.zeros_like(step.bias),
        }
        self._module.load_state_dict(
            {
                f"{name}_l0{suffix}": weights.copy(_in_torch_order(direction))
                for name, array in arrays.items()
                for suffix, direction in zip(("", "_reverse"), array, strict=True)
            }
        )

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        is_marked = batch.token_type_ids[batch.output_indices] == 1
        is_marked[int(batch.cu_outputs[-1]) :] = False
        totals = torch.nn.functional.pad(is_marked.cumsum(0), (1, 0))
        lengths = [count for count in totals[batch.cu_outputs].diff().tolist() if count]
        output = x.new_zeros(len(x), 2 * self._module.hidden_size, dtype=torch.float32)
        if lengths:
            rows = rnn.pack_sequence(
                list(torch.split(x[is_marked].float(), lengths)), enforce_sorted=False
            )
            output[is_marked] = torch.cat(rnn.unpack_sequence(self._module(rows)[0]))
        return output


def _in_torch_order(gates: Array) -> Array:
    input_gate, output_gate, forget_gate, cell = np.split(gates, 4)
    return np.concatenate([input_gate, forget_gate, cell, output_gate])
