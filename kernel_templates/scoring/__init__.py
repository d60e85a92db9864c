"""Block scores for selection, by query or by SparDA's forecast."""
