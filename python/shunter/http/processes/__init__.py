"""Several front processes that act as one server."""
