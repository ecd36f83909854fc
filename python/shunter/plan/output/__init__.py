"""A plan as text, JSON, a plot and launch commands."""
