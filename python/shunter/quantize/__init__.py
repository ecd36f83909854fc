"""Converts a checkpoint to another number format."""
