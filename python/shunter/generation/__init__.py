"""From prompts to results: what the server, the command line and `LLM` share."""
