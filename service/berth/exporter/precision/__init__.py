"""Reduced precision, and the gate that it must pass."""
