"""Exports a checkpoint as Text Embeddings Inference (TEI) reads it, for `berth tei`."""
