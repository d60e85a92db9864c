"""Launching a call again in a worker. A `snapshot` of it becomes a `testbed`'s `memory`."""
