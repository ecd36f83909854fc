"""Finds the replicas, keeps links to them, and knows their health and load."""
