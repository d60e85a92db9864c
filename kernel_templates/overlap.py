"""Programmatic dependent launch: from Hopper on, a kernel can start before the previous ends.

That saves half a microsecond, and a decode step has hundreds of kernels. One that is launched with
`launch_pdl=can_overlap()` must call `await_previous` before it touches memory.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def can_overlap() -> bool:
    return not triton.knobs.runtime.interpret and tl.target_info.cuda_capability_geq(9)


@triton.jit
def await_previous() -> None:
    if can_overlap():
        tl.extra.cuda.gdc_wait()


@triton.jit
def release_next() -> None:
    """Lets the next kernel start. Call it after the main loop: any earlier, it costs time."""
    if can_overlap():
        tl.extra.cuda.gdc_launch_dependents()
