"""The pytest-benchmark suite behind `nosa-tune regress`."""
