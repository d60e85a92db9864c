"""The front end for a kernel that has no autotuner.

The launch as written is the standard and the incumbent.
"""
