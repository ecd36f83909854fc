"""Benchmarks of single kernels, of dispatch and combine, and of the TransferEngine."""
