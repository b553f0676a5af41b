"""Writes an `Encoder` as an ONNX graph, by implementing its operations as nodes."""
