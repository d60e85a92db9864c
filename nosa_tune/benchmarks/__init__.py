"""Programs that measure one thing each. Run them with `python -m`."""
