"""Compares the predictions of two checkpoints."""
