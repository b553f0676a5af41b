"""Runs inside Triton, in place of the C++ ONNX Runtime backend that NVIDIA's wheel lacks."""

import json
from pathlib import Path

import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        self.inputs = [tensor["name"] for tensor in config["input"]]
        [self.output] = [tensor["name"] for tensor in config["output"]]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        graph = Path(arguments["model_repository"], arguments["model_version"], "model.onnx")
        self.session = onnxruntime.InferenceSession(graph, options)

    def execute(self, requests):
        return [self._answer(request) for request in requests]

    def _answer(self, request):
        feeds = {n: triton.get_input_tensor_by_name(request, n).as_numpy() for n in self.inputs}
        [output] = self.session.run([self.output], feeds)
        return triton.InferenceResponse([triton.Tensor(self.output, output)])
