"""The HTTP APIs. Each is a folder that adapts its wire format to `neutral`, and an entry in `registry`."""
