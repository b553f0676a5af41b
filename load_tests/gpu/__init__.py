"""The benchmark for a GPU: `make bench-gpu`."""
