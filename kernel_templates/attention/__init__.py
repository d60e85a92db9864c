"""Attention over the selected blocks, and dense attention."""
