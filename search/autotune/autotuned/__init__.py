"""The front end for a kernel that has an autotuner: Triton's, a subclass of that, or ours."""
