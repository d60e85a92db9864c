"""The tuner.

It finds the best config of any `Problem`, and knows nothing of what the kernels compute.
"""
