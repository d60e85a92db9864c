"""The front end for a kernel that has an autotuner: Triton's own, a subclass of it, or
`nosa_tune.autotune`'s.
"""
