"""Runtimes. A backend knows only tensors."""
