"""Converts a checkpoint, verifies the result, and publishes it as a version in the repository."""
