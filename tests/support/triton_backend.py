"""Runs inside Triton, in place of the C++ ONNX Runtime backend that NVIDIA's wheel lacks.

Like that backend, it reads the outputs from a version's graph if the config names none, and loads
a version only if their sizes equal the config's.
"""

import json
from pathlib import Path

import onnxruntime
import triton_python_backend_utils as triton


def open_graph(folder):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(Path(folder, "model.onnx"), options)


def output_of(session, config):
    [output] = session.get_outputs()
    axes = output.shape[1:] if config["max_batch_size"] else output.shape
    dims = [axis if isinstance(axis, int) else -1 for axis in axes]
    return {"name": output.name, "data_type": "TYPE_FP32", "dims": dims}


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        if not config.as_dict()["output"]:
            # Only this process's first argument says which version it is for.
            path = Path(Path("/proc/self/cmdline").read_text().split("\0")[1])
            config.add_output(output_of(open_graph(path.parent), config.as_dict()))
        return config

    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        self.inputs = [tensor["name"] for tensor in config["input"]]
        self.session = open_graph(Path(arguments["model_repository"], arguments["model_version"]))
        [declared], found = config["output"], output_of(self.session, config)
        if declared["dims"] != found["dims"]:
            raise ValueError(f"the graph gives {found['dims']}, and not {declared['dims']}")
        self.output = declared["name"]

    def execute(self, requests):
        return [self._answer(request) for request in requests]

    def _answer(self, request):
        feeds = {n: triton.get_input_tensor_by_name(request, n).as_numpy() for n in self.inputs}
        [output] = self.session.run([self.output], feeds)
        return triton.InferenceResponse([triton.Tensor(self.output, output)])
