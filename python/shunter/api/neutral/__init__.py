"""The request and the events that belong to no API, and the interface of an adapter between them and one."""
