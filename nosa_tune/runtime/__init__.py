"""The model, its methods and its caches."""
