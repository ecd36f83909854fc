"""What a model is made of, as the C++ engine builds it, and the configs of some published models."""
