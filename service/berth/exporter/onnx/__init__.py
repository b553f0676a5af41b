"""Writes an encoder's ONNX graph straight from its weights."""
