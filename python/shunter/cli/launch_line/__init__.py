"""What typer lacks: vLLM's spellings of a command line, and help that fits any terminal."""
