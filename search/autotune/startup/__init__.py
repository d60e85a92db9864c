"""`nosa-tune run` puts this folder on `PYTHONPATH`, to patch each of a program's processes."""
