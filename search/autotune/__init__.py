"""The tuner's client for any Triton kernel, in place of `triton.autotune`.

A launch goes through `patch`. If its key is new, `choosing` finds a config for the `call`: in the `database`, or by
`tuning` it in the `session`'s workers, which `replay` the call on a copy of its arguments.
"""
