"""The first runtime: it writes the operations as ONNX nodes."""
