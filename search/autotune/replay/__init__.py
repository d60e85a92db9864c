"""Launching a call again in a worker: a `snapshot` of its arguments becomes the `memory` of a
`testbed`.
"""
