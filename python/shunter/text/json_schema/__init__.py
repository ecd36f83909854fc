"""Inspects and validates against the JSON schemas that clients send."""
