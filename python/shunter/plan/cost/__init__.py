"""The cost model: the memory that a rank needs, and the time of its kernels, links and steps."""
