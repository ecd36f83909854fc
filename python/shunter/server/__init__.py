"""The HTTP server in front of one engine."""
