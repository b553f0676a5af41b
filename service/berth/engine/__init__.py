"""Loaded models and the scheduler that runs them. Every transport is a shell over this."""
