"""Loads a tokenizer so that it gives the same token ids as when the model was trained."""
