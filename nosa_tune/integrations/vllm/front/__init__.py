"""`adaptive` in front of vLLM's own attention.

We take the long chunks of long prompts, and it keeps all else.
"""
