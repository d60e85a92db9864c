"""What users call: a model, its caches, the operator, and the checks on their arguments."""
