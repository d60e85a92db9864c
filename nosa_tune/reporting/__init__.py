"""Benchmarks and the reports written from them."""
