"""The HTTP plumbing that the server and the router share."""
