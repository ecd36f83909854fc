"""Builds the llguidance grammars of structured output and tool calls."""
