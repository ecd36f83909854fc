"""`shunter bench`: checks an op or a whole model, then times it against its floor and its peer."""
