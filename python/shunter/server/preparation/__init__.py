"""The way of a request from its body's bytes to the engine."""
