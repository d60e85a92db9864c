"""The tuner's client for any Triton kernel, in place of `triton.autotune`.

- `autotuned/` and `plain/` are the two front ends. Each launches a known key at once, and describes
  a new one as a `Launch`.
- `deciding.decide` turns a `Launch` into a `Decision`, from what is `stored` or by `tuning`.
- `replay/` is what the workers do with a copy of the call.
- `analysis/` is what the kernel's source and IR say.
- `patch` and `decorator` put the front ends in Triton's place.
"""
