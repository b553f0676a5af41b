"""Compiles the kernels that plans launch, for a compute capability such as 90, with no GPU."""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from berth.backends.pytorch.fused import FusedKernels
from tests.pytorch.plans import rows_of, run
from tests.support.encoders import random_encoder

CASES = [
    ("rotary", None, torch.float32),
    ("decoder", "last", torch.bfloat16),
    ("bias", None, torch.float16),
    ("buckets", "masks", torch.float16),
]


def main(capability):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    kernels = {}

    def compiling(function, grid):
        def launch(*arguments, **options):
            kernel = function.run(*arguments, grid=grid, warmup=True, **options)
            kernels[kernel.hash] = {
                "name": kernel.name,
                "shared": kernel.metadata.shared,
                "tf32": "tf32" in kernel.asm["ptx"],
            }

        return launch

    triton.JITFunction.__getitem__ = compiling
    for position, picks, dtype in CASES:
        precision = {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(dtype, "fp32")
        encoder = random_encoder(position, precision, picks, width=3 * 64)
        run(encoder, FusedKernels(has_flash=False), rows_of(5), dtype=dtype)
    print(json.dumps(list(kernels.values())))


if __name__ == "__main__":
    main(int(sys.argv[1]))
