"""Stored results: the schema and its migrations, the store, and the configs that ship with the
package.
"""
