"""`nosa-tune run` puts this folder on `PYTHONPATH`, so that each Python process of a program is
patched.
"""
