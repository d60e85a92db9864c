"""Stored results: the schema, its migrations, the store, and the plans that ship."""
