"""The model repository: a folder that Triton loads as it is."""
