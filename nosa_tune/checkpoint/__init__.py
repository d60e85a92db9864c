"""Where a model comes from: presets, and checkpoints on disk or on the hub."""
