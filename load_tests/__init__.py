"""Benchmarks and load tests. They run by hand, on an otherwise idle machine."""
