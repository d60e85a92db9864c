"""The norms and the matrix products, in 16 bits and in FP8."""
