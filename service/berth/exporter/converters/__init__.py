"""Converters, which each turn one kind of source into an ONNX graph."""
