"""The tuner's client for any Triton kernel: a stand-in for `triton.autotune`.

A launch goes through `standin`. If its key is new, `choosing` finds a config for the `call`: from the database, or by
having the `session` tune it. Workers get the call as a `snapshot`, and check and time it on a `testbed`.
"""
