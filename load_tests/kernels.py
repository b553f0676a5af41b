"""Each native kernel's share of one core's peak, on DistilBERT for answers, which cuts no layer."""

import subprocess
import time
from pathlib import Path
from statistics import median

import numpy as np
import onnx
import onnxruntime as ort

from berth.backends.native import _core
from berth.backends.native.plan import record_plan
from berth.cli.huge_pages import restart_with_huge_pages
from berth.repository.contents import read_verified
from berth.repository.description import read_description
from berth.repository.manifest import read_manifest
from load_tests import models, report

_ROUNDS = 9
_BATCHES = [(1, 25), (16, 25), (2, 180), (1, 512)]
_LAYERS, _HIDDEN = 6, 768
_FLAGS = {
    "avx512_vnni": ["-mavx512bw", "-mavx512vnni"],
    "avx512": ["-mavx512bw"],
    "avx2_vnni": ["-mavx2", "-mavxvnni"],
    "avx2": ["-mavx2"],
}


def _peak_program(instruction_set: str) -> Path:
    models.WORKSPACE.mkdir(parents=True, exist_ok=True)
    program = models.WORKSPACE / f"peak-{instruction_set}"
    flags = ["-O2", "-std=c++17", "-mfma", *_FLAGS[instruction_set]]
    subprocess.run(["g++", *flags, Path(__file__).with_name("peak.cpp"), "-o", program], check=True)
    return program


def _peaks(program: Path) -> dict[str, float]:
    """Operations a second."""
    fp32, int8 = subprocess.check_output(program).split()
    return {"fp32": float(fp32) * 1e9, "int8": float(int8) * 1e9}


def _plan(precision: str, instruction_set: str) -> _core.Plan:
    models.prepare("question_answering", precision)
    folder = models.REPOSITORY / f"question_answering-{precision}/1"
    manifest = read_manifest(folder)
    encoder = read_description(read_verified(folder, manifest, manifest.checksums))
    return record_plan(encoder, manifest.limits.max_length, instruction_set)


def _shares(plan: _core.Plan, precision: str, rows: int, length: int, peak: Path) -> dict[str, str]:
    ids = np.random.default_rng(0).integers(1000, 20000, rows * length)
    batch = _core.Batch(ids, 0 * ids, [length] * rows, [0] * rows, [1] * rows)
    # Two operations for each weight. A layer has twelve squares of them.
    in_matmuls = _LAYERS * len(ids) * 2 * 12 * _HIDDEN**2
    in_attention = _LAYERS * len(ids) * 2 * 2 * length * _HIDDEN
    rounds = []
    for _ in range(_ROUNDS):
        peaks = _peaks(peak)
        plan.run(batch)
        seconds = plan.profile(batch)
        total, matmuls = sum(seconds.values()), seconds[f"{precision} matmul"]
        rounds.append(
            {
                "Matmuls, of peak": in_matmuls / matmuls / peaks[precision],
                "Attention, of fp32's peak": in_attention / seconds["attention"] / peaks["fp32"],
                "Time in attention": seconds["attention"] / total,
                "Time outside both": 1 - (matmuls + seconds["attention"]) / total,
            }
        )
    return {name: f"{median(each[name] for each in rounds):.0%}" for name in rounds[0]}


def _onnx_runtimes_share(precision: str, peak: Path) -> float:
    """Of its bare matmul, with no scaling, bias or activation, and weights that stay in cache."""
    graph, left, right = {
        "fp32": ("(float[a, b] x) => (float[a, c] y) {y = MatMul(x, w)}", np.float32, np.float32),
        "int8": ("(uint8[a, b] x) => (int32[a, c] y) {y = MatMulInteger(x, w)}", np.uint8, np.int8),
    }[precision]
    rng = np.random.default_rng(0)
    x, weight = rng.integers(0, 64, (400, _HIDDEN)), rng.integers(-64, 64, (_HIDDEN, 4 * _HIDDEN))
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> matmul {graph}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(right), "w"))
    options, feeds = ort.SessionOptions(), {"x": x.astype(left)}
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options)
    shares = []
    for _ in range(_ROUNDS):
        limit, begun = _peaks(peak)[precision], time.perf_counter()
        for _ in range(10):
            session.run(None, feeds)
        shares.append(10 * 2 * len(x) * weight.size / (time.perf_counter() - begun) / limit)
    return median(shares)


def main() -> None:
    restart_with_huge_pages()  # As `berth serve` does.
    fastest, *_ = instruction_sets = _core.instruction_sets()
    rows = []
    for name in instruction_sets:
        peak = _peak_program(name)
        for precision in ("fp32", "int8"):
            plan = _plan(precision, name)
            rate = median(_peaks(peak)[precision] for _ in range(_ROUNDS))
            for count, length in _BATCHES if name == fastest else _BATCHES[1:2]:
                row = {"Kernels": name, "Precision": precision, "Peak, Gop/s": f"{rate / 1e9:.0f}"}
                row["Batch"] = f"{count} x {length}"
                rows.append(row | _shares(plan, precision, count, length, peak))
    report.print_table("kernels", rows)
    for precision in ("fp32", "int8"):
        share = _onnx_runtimes_share(precision, _peak_program(fastest))
        print(f"ONNX Runtime's bare {precision} matmul: {share:.0%} of peak")


if __name__ == "__main__":
    main()
