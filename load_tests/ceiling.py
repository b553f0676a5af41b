"""How fast this machine multiplies matrices, which no server can beat."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort

from berth.backends.cores import usable_cores

_ROWS, _HIDDEN, _REPEATS = 384, 768, 25
# DistilBERT: twelve hidden-by-hidden products in a layer, two operations per weight.
_OPERATIONS_PER_TOKEN_AND_LAYER = 2 * 12 * _HIDDEN**2
_LAYERS_ON_ALL_TOKENS = {"classification": 5, "fill_mask": 5, "question_answering": 6}


def operations(task: str, tokens: int) -> int:
    """In the products with weights that Berth's graph does on every token."""
    return tokens * _OPERATIONS_PER_TOKEN_AND_LAYER * _LAYERS_ON_ALL_TOKENS[task]


def operations_per_second(precision: str) -> float:
    """ONNX Runtime's own kernel on the feed-forward product, with a run on each core."""
    graph, left, right = {
        "fp32": ("(float[a, b] x) => (float[a, c] y) {y = MatMul(x, w)}", np.float32, np.float32),
        "int8": ("(uint8[a, b] x) => (int32[a, c] y) {y = MatMulInteger(x, w)}", np.uint8, np.int8),
    }[precision]
    x = np.ones((_ROWS, _HIDDEN), left)
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> ceiling {graph}')
    weight = np.ones((_HIDDEN, 4 * _HIDDEN), right)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options)

    def median_seconds(_core: int) -> float:
        times = []
        for _ in range(_REPEATS):
            begun = time.perf_counter()
            session.run(None, {"x": x})
            times.append(time.perf_counter() - begun)
        return float(np.median(times))

    with ThreadPoolExecutor(cores := usable_cores()) as pool:
        return sum(2 * _ROWS * weight.size / s for s in pool.map(median_seconds, range(cores)))
