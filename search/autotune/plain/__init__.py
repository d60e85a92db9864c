"""Tuning launches of kernels that have no autotuner. The launch as written is the reference and the incumbent."""
