"""ONNX graphs that Berth did not write: reading them, and giving them the standard tensors."""
