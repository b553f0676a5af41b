"""From a checkpoint to a verified version in the repository."""
