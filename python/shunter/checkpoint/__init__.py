"""Finding a checkpoint and reading its small files. The engine reads the weights."""
