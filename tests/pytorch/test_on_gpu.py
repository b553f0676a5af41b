"""What needs the hardware: `make test-gpu`."""

import shutil

import pytest
import torch

from berth.backends.pytorch.batch import Packer, bucket_shapes
from berth.backends.pytorch.cuda import CudaRunner, Gpu
from berth.backends.pytorch.plan import Plan
from berth.tokenization.tensorizer import pack
from tests.pytorch.plans import assert_right, rows_of
from tests.support.encoders import MAX_LENGTH, POSITIONS, random_encoder
from tests.support.oracle import Oracle
from tests.support.parity import assert_matches_transformers
from tests.support.serving import open_engine, predictor, refresh

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU"),
]


@pytest.mark.parametrize("name", ["topics", "score", "answers", "masks", "entities", "vectors"])
def test_every_task_equals_transformers(tiny_repo, checkpoints, name):
    with open_engine(tiny_repo, name, backend="torch") as engine:
        manifest = engine.catalog.find(name).manifest
        oracle, longest = Oracle(checkpoints[name], manifest.task), manifest.limits.max_length
        assert_matches_transformers(predictor(engine, name), oracle, manifest.task, longest)


@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize("picks", [None, "masks"])
def test_graphs_follow_each_batchs_offsets_in_fp16(position, picks):
    from berth.backends.pytorch.fused import FusedKernels

    encoder, device = random_encoder(position, "fp16", picks, width=48), torch.device("cuda", 0)
    kernels = FusedKernels(has_flash=True)
    packer = Packer(encoder, MAX_LENGTH, True)
    runner = CudaRunner(Plan(encoder, MAX_LENGTH, device, kernels), Gpu(device), torch.float16)
    runner.capture(bucket_shapes(512, 256, MAX_LENGTH), packer.pack(pack(rows_of(1))))
    for lengths in [(290, 200), (1, 2, 280), (5,), (300, 299), (3, 3, 3)]:
        rows = rows_of(*lengths)
        output = runner.run(packer.pack(pack(rows)), torch.float16, lambda output: output)
        assert_right(torch.from_numpy(output), encoder, rows, 5e-2)


def test_a_model_is_right_after_another_has_been_retired(tiny_repo, repo, checkpoints):
    for name in ("score", "topics"):
        shutil.copytree(tiny_repo / name, repo / name)
    with open_engine(repo, backend="torch", poll_interval=0) as engine:
        for version in (2, 3):
            shutil.copytree(repo / "topics/1", repo / f"topics/{version}")
            refresh(engine)
        oracle = Oracle(checkpoints["score"], "regression")
        longest = engine.catalog.find("score").manifest.limits.max_length
        assert_matches_transformers(predictor(engine, "score"), oracle, "regression", longest)
