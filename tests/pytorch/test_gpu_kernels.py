"""The GPU's kernels without a GPU: in Triton's interpreter, and through its compiler."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

from berth.backends.pytorch.batch import Shape
from berth.model import spec
from tests.pytorch.plans import assert_right, rows_of, run
from tests.support.encoders import POSITIONS, random_encoder

pytest.importorskip("triton")
from berth.backends.pytorch import fused, gpu_kernels

ROOMY = Shape(tokens=96, rows=4, outputs=40, longest=96)


# The interpreter computes on spare tokens in numpy.
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize(
    ("picks", "precision", "shape"), [("masks", "fp32", ROOMY), ("first", "fp16", None)]
)
def test_they_give_numpys_answers(position, picks, precision, shape):
    encoder, rows = random_encoder(position, precision, picks), rows_of(70, 1, 9)
    dtype, tolerance = (torch.float16, 5e-2) if precision == "fp16" else (torch.float32, 1e-4)
    output = run(encoder, fused.FusedKernels(has_flash=False), rows, shape, dtype)
    assert_right(output, encoder, rows, tolerance)


class NoLaunches:
    def __getitem__(self, grid):
        return lambda *arguments, **options: None


@pytest.mark.parametrize("position", POSITIONS)
def test_a_plan_reads_nothing_back_so_a_graph_can_capture_it(position, monkeypatch):
    """The meta device has shapes and no values. It also checks the call to flash attention."""
    for kernel in ("add_norm", "rotate", "attend"):
        monkeypatch.setattr(gpu_kernels, kernel, NoLaunches())
    encoder = random_encoder(position, "fp16", width=48)
    encoder = replace(encoder, head=spec.Head((spec.Pool(get_args(spec.Pooling)),)))
    with torch.profiler.profile(record_shapes=True) as profile:
        output = run(encoder, fused.FusedKernels(True), rows_of(9), ROOMY, torch.float16, "meta")
    assert output.shape == (ROOMY.rows, 6 * 48)
    operators = {event.name for event in profile.events()}
    assert ("aten::_flash_attention_forward" in operators) == (
        position in (None, "rotary", "decoder")
    )
    assert "torch_attn::_varlen_attn" not in operators  # It may choose cuDNN.


@pytest.mark.parametrize("window", [None, 0, 64])
@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention_gets_the_arguments_that_varlen_attn_would(window, causal, monkeypatch):
    schema, calls = torch.ops.aten._flash_attention_forward.default._schema, []

    def record(*positional, **named):
        names = [argument.name for argument in schema.arguments]
        given = dict(zip(names, positional, strict=False)) | named
        calls.append(
            {
                name: value.tolist() if torch.is_tensor(value) else value
                for name, value in given.items()
                if value is not None
            }
        )
        return [torch.zeros(7, 2, 8) for _ in range(5)]

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", record)
    q, k, v = torch.randn(3, 7, 2, 8)
    cu_seqlens, reach = (
        torch.tensor([0, 3, 7, 7], dtype=torch.int32),
        -1 if window is None else window,
    )
    fused._flash_attention(
        q, k, v, SimpleNamespace(cu_seqlens=cu_seqlens, longest=4), window, causal
    )
    varlen_attn(
        q,
        k,
        v,
        cu_seqlens,
        cu_seqlens,
        4,
        4,
        scale=1.0,
        window_size=(reach, 0 if causal else reach),
    )
    ours, torchs = calls
    assert ours == torchs


def test_they_compile_for_an_h100(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.pytorch.compile_for", "90"]
    kernels = json.loads(subprocess.check_output(command, env=environment))
    assert {kernel["name"] for kernel in kernels} == {"add_norm", "rotate", "attend"}
    assert not any(kernel["tf32"] for kernel in kernels)
    assert max(kernel["shared"] for kernel in kernels) <= 64 * 1024  # Any supported GPU has it.
