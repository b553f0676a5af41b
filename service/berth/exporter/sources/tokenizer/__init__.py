"""Finds the ids that a model was trained on."""
