"""Finds a checkpoint, and reads its config, weights and tokenizer."""
