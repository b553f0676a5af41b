"""Steps that read marked tokens, and decoders' attention, in every runtime against numpy."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch

from berth.backends.native import why_unavailable
from berth.backends.onnx_graph import OnnxGraph
from berth.backends.onnx_runtime import OnnxRuntime
from berth.backends.openvino import OpenVino
from berth.backends.padded import unpadded
from berth.backends.picks import Picker
from berth.backends.pytorch.batch import Shape
from berth.backends.pytorch.kernels import Kernels
from berth.exporter.onnx.builder import Graph
from berth.exporter.onnx.encoder import write_encoder
from berth.exporter.onnx.matmuls import Matmuls
from berth.model import spec
from berth.repository.manifest import Limits, Manifest, TensorSpec
from berth.tokenization.tensorizer import TokenSequence, pack
from tests.pytorch import plans
from tests.support.encoders import MAX_LENGTH, normal, random_encoder, random_linear, random_rows
from tests.support.numpy_runtime import run_row

RNG = np.random.default_rng(0)
WIDTH = 36


def hiding_marked(position):
    encoder = random_encoder(position)
    layers = (
        replace(layer, attention=replace(layer.attention, skips_marked=True))
        for layer in encoder.layers
    )
    return replace(encoder, layers=tuple(layers))


def with_head(*steps, position=None, **fields):
    return replace(random_encoder(position), head=spec.Head(steps, **fields))


def lstm(size):
    shapes = (2, 4 * size, WIDTH), (2, 4 * size, size), (2, 4 * size)
    return spec.Lstm("lstm", *(normal(RNG, *shape, scale=0.3) for shape in shapes))


def last_third(length):
    return np.arange(length) >= max(length - 5, length * 2 // 3, 1)


def first_third(length):
    return np.arange(length) < length // 3


def all_but_the_ends(length):
    return np.isin(np.arange(length), range(3, length - 4))


POOL = spec.Pool(get_args(spec.Pooling), skips_marked=True)
BRANCHES = spec.Branches((spec.Head((lstm(7),)), spec.Head((random_linear(RNG, WIDTH, 3),))))
MEAN = spec.Head((spec.Pool(("mean",)),))
CASES = {
    "hidden keys": (hiding_marked(None), last_third),
    "hidden keys, window": (hiding_marked("rotary"), last_third),
    "hidden keys, buckets": (hiding_marked("buckets"), last_third),
    "pool": (with_head(POOL), first_third),
    "lstm": (with_head(lstm(40), picks="masks"), all_but_the_ends),
    "branches": (with_head(BRANCHES, picks="masks"), all_but_the_ends),
    "decoder": (random_encoder("decoder"), first_third),
    "last": (with_head(position="decoder", picks="last"), first_third),
    "last but pad": (with_head(position="decoder", picks="last", pad_id=7), first_third),
    "bf16": (random_encoder("decoder", "bf16", "last"), first_third),
    "no layers": (replace(random_encoder(), layers=(), head=MEAN), first_third),
}


def rows_for(encoder, marks):
    rows = []
    for ids in random_rows(1, 290, 9, 33, 2):
        ids[len(ids) - len(ids) % 3 :] = 7
        masks = list(range(1, len(ids), 2)) or [0] if encoder.head.picks == "masks" else []
        rows.append(TokenSequence(ids, marks(len(ids)).astype(int), ids, ids, False, masks))
    return rows


def on_native(encoder, rows, tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    from berth.backends.native import _core
    from berth.backends.native.plan import record_plan

    batch, plan = pack(rows), record_plan(encoder, MAX_LENGTH, _core.instruction_sets()[0])
    picks = Picker.of(encoder.head).positions(batch)
    return plan.run(
        _core.Batch(batch.input_ids, batch.types(), batch.lengths, *picks), _core.Pool(2)
    )


def on_torch(encoder, rows, tmp_path):
    return plans.run(encoder, Kernels(), rows, Shape(512, 9, 200, MAX_LENGTH)).numpy()


def on_gpu_kernels(encoder, rows, tmp_path):
    pytest.importorskip("triton")
    from berth.backends.pytorch.fused import FusedKernels

    return plans.run(encoder, FusedKernels(has_flash=False), rows).numpy()


def on_graph(runner, layout="unpadded", max_length=MAX_LENGTH):
    def run(encoder, rows, tmp_path):
        feeds = {
            "input_ids": [row.ids for row in rows],
            "attention_mask": [1 + 0 * row.ids for row in rows],
            "token_type_ids": [row.token_type_ids for row in rows],
        }
        per = [] if encoder.head.picks == "last" or encoder.head in (MEAN,) else ["sequence"]
        per = [] if POOL in encoder.head.steps else per
        if encoder.head.picks == "masks":
            feeds["mask_positions"], per = [row.mask_positions for row in rows], ["masks"]
        width = run_row(encoder, [1], [0], [0]).shape[1]
        inputs = [TensorSpec(name=name, dtype="int64", shape=["batch", name]) for name in feeds]
        output = TensorSpec(name="output", dtype="float32", shape=["batch", *per, width])
        manifest = Manifest.model_construct(
            inputs=inputs, outputs=[output], layout=layout, limits=Limits(max_length=max_length)
        )
        write_encoder(Matmuls(g := Graph()), encoder, manifest)
        g.save(tmp_path)
        graph = OnnxGraph({path.name: np.fromfile(path, np.uint8) for path in tmp_path.iterdir()})
        padded = {
            name: torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, own)), True).numpy()
            for name, own in feeds.items()
        }
        return unpadded(pack(rows), runner(graph).run(padded))

    return run


RUNTIMES = {
    "native": on_native,
    "torch": on_torch,
    "gpu kernels": on_gpu_kernels,
    "onnxruntime": on_graph(OnnxRuntime),
    "onnxruntime in blocks": on_graph(OnnxRuntime, max_length=8192),
    "onnxruntime padded": on_graph(OnnxRuntime, "padded"),
    "openvino in blocks": on_graph(lambda graph: OpenVino(graph, 1, 1), max_length=8192),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("case", CASES)
def test_a_runtime_gives_numpys_answer(case, runtime, tmp_path):
    encoder, marks = CASES[case]
    rows = rows_for(encoder, marks)
    rows = rows[2:] if runtime == "gpu kernels" else rows  # Triton's interpreter is slow.
    expected = [run_row(encoder, r.ids, r.token_type_ids, r.mask_positions) for r in rows]
    expected = np.concatenate(expected)
    actual = RUNTIMES[runtime](encoder, rows, tmp_path)
    np.testing.assert_allclose(actual[: len(expected)], expected, atol=1e-4)
