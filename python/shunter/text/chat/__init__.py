"""Renders a conversation into a prompt, and parses the output into reasoning, content and tool calls."""
