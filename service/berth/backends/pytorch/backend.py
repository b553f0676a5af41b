"""Opens a version on PyTorch, on a GPU or on the CPU."""

import logging
from functools import partial
from importlib.metadata import version as installed_version

import numpy as np
import torch
from packaging.version import Version as Release
from torch import Tensor

from berth.backends.base import Backend, Floats, Session, Version
from berth.backends.pytorch.batch import Packer, bucket_shapes
from berth.backends.pytorch.cuda import CudaRunner, Gpu
from berth.backends.pytorch.kernels import Kernels
from berth.backends.pytorch.plan import Plan
from berth.backends.pytorch.runner import PlanRunner
from berth.backends.settings import BackendSettings
from berth.errors import BerthError, first_line
from berth.extras import is_installed
from berth.repository.description import read_description
from berth.repository.triton_config import GPU_BATCH_ROWS, GPU_BATCH_TOKENS
from berth.tokenization.batch import TokenBatch, finite_sequences

logger = logging.getLogger(__name__)

# The oldest torch release whose source the GPU code was written against.
_FIRST_FOR_GPUS = Release("2.11")
# Ampere. Neither the Triton language nor flash attention supports an older GPU.
_MIN_COMPUTE_CAPABILITY = (8, 0)
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class TorchBackend(Backend):
    runs_int8 = False

    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        self.slots = self.intra_op_threads = 1  # torch has one pool of threads for the process.
        torch.set_num_threads(settings.threads)
        torch.set_float32_matmul_precision("highest")  # Not TF32, whatever the program has set.
        self.device, self.kernels = torch.device("cpu"), Kernels()

    def open(self, version: Version) -> Session:
        manifest = version.manifest
        if manifest.precision == "int8":
            raise BerthError("--backend torch does not run int8. Export it with --precision fp16.")
        encoder = read_description(version.contents)
        if encoder is None:
            raise BerthError(
                "it has only an ONNX graph, which --backend torch does not run: it was traced, "
                "imported, or exported by Berth 0.1.0. Use --backend auto."
            )
        max_length = manifest.limits.max_length
        plan = Plan(encoder, max_length, self.device, self.kernels)
        # Without this input, the graph reads every token as of type 0.
        has_token_types = any(spec.name == "token_type_ids" for spec in manifest.inputs)
        packer = Packer(encoder, max_length, has_token_types)
        dtype = _DTYPES.get(manifest.precision, torch.float32)
        runner = self.runner(plan, packer, dtype, max_length)
        return TorchSession(version, packer, runner, dtype)

    def runner(self, plan: Plan, packer: Packer, dtype: torch.dtype, max_length: int) -> PlanRunner:
        return PlanRunner(plan)


class TorchCudaBackend(TorchBackend):
    batch_rows, batch_tokens = GPU_BATCH_ROWS, GPU_BATCH_TOKENS

    def __init__(self, settings: BackendSettings) -> None:
        _check_gpu(settings.device_index)
        from berth.backends.pytorch.fused import FusedKernels

        super().__init__(settings)
        self.slots = 2  # One batch is packed, or decoded, while another runs.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cudnn.allow_tf32 = False
        self.device = torch.device("cuda", settings.device_index)
        has_flash = torch.backends.cuda.is_flash_attention_available()
        self.kernels, self._gpu = FusedKernels(has_flash), Gpu(self.device)

    def runner(self, plan: Plan, packer: Packer, dtype: torch.dtype, max_length: int) -> PlanRunner:
        runner = CudaRunner(plan, self._gpu, dtype)
        shapes = bucket_shapes(self.max_batch_tokens, self.max_batch_size, max_length)
        if plan.can_be_captured:
            runner.capture(shapes, packer.pack(TokenBatch(np.zeros(1, np.int64), np.arange(2))))
        return runner


def _check_gpu(index: int) -> None:
    """Raises unless this torch, and Berth's kernels, can run on the GPU."""
    instead = "For the CPU, add --device cpu."
    if torch.version.cuda is None or not is_installed("triton"):
        raise BerthError(f"torch {torch.__version__} was installed without CUDA. {instead}")
    if Release(installed_version("torch")) < _FIRST_FOR_GPUS:
        raise BerthError(f"--backend torch needs torch {_FIRST_FOR_GPUS} or later on a GPU.")
    if index >= (count := torch.cuda.device_count()) or not torch.cuda.is_available():
        raise BerthError(f"there is no GPU cuda:{index} that torch can use, of {count}. {instead}")
    name, capability = torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index)
    if capability < _MIN_COMPUTE_CAPABILITY:
        needed, found = (f"{a}.{b}" for a, b in (_MIN_COMPUTE_CAPABILITY, capability))
        raise BerthError(
            f"--backend torch needs a GPU of compute capability {needed} or later, and "
            f"cuda:{index} ({name}) has {found}. Try --backend onnxruntime --device cuda:{index}."
        )
    try:
        # torch only warns of a GPU that it was not compiled for, until a kernel is launched.
        torch.ones(1, device=torch.device("cuda", index)).item()
    except RuntimeError as error:
        raise BerthError(
            f"torch {torch.__version__} cannot run on cuda:{index} ({name}): {first_line(error)}"
        ) from error


class TorchSession(Session):
    def __init__(
        self, version: Version, packer: Packer, runner: PlanRunner, dtype: torch.dtype
    ) -> None:
        self._reference, self._packer = version.reference, packer
        self._runner, self._dtype = runner, dtype
        self._per_sequence = version.manifest.has_output_per_sequence
        self._vocabulary_size: int = version.tensorizer.tokenizer.get_vocab_size()
        self._has_overflowed = False

    def run(self, batch: TokenBatch, *, intra_op: bool = False) -> Floats:
        output = self._run_in_parts(batch, self._dtype)
        if self._dtype == torch.float16 and not np.isfinite(output).all():
            if not self._has_overflowed:
                logger.warning("%s overflows fp16. Such rows run again in fp32.", self._reference)
            self._has_overflowed = True
            bounds = batch.output_bounds(per_sequence=self._per_sequence)
            overflowed = ~finite_sequences(output, bounds)
            again = self._run_in_parts(batch.select(np.flatnonzero(overflowed)), torch.float32)
            output[overflowed.repeat(np.diff(bounds))] = again
        return output

    def _run_in_parts(self, batch: TokenBatch, dtype: torch.dtype) -> Floats:
        count = int(batch.output_bounds(per_sequence=self._per_sequence)[-1])
        try:
            finish = partial(self._finish, count, batch.top_k)
            return self._runner.run(self._packer.pack(batch), dtype, finish)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
        # Outside the handler, whose traceback holds the failed run's tensors.
        halves = range(len(batch) // 2), range(len(batch) // 2, len(batch))
        return np.concatenate([self._run_in_parts(batch.select(half), dtype) for half in halves])

    def _finish(self, count: int, top_k: int, output: Tensor) -> Tensor:
        if not top_k:
            return output[:count]
        logits = output[:count]
        eligible = logits[:, : self._vocabulary_size]
        ids = eligible.topk(min(top_k, eligible.shape[1])).indices
        return torch.stack([ids.float(), logits.softmax(1).gather(1, ids)], 1)
