"""The generated parts of the documentation, which scripts/update_results.py puts between their markers."""
