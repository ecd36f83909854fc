"""Benchmarks that load a whole model in the engine."""
