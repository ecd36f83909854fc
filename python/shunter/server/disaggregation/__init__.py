"""A prefiller's and a decoder's side of the links from a router."""
