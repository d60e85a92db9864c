"""The templates of a decode step.

Each reads its positions on the GPU, so that a CUDA graph can replay it.
"""
