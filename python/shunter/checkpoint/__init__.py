"""Finds a checkpoint and reads its small files. The engine reads the weights."""
