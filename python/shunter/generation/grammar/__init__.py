"""Runs grammars with llguidance, which computes a bitmask of the tokens that may come next."""
