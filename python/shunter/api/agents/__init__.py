"""What the Responses and Messages APIs have in common. It registers no route."""
