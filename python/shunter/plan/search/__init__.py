"""The search over layouts, roles and batch sizes for the best deployment."""
