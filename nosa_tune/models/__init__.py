"""The weights, and the forward pass."""
