"""Launches that call a kernel's `run` themselves, and so never pass through `kernel[grid]`."""

import os
import sys
from collections.abc import Callable
from functools import partial
from types import CodeType, FrameType, ModuleType
from typing import Any

import wrapt

from nosa_tune.search.autotune.autotuned.state import unwatched
from nosa_tune.search.autotune.dynamo import untraced
from nosa_tune.search.core.workers.fork_server import IN_A_WORKER

Run = Callable[..., Any]
KERNEL_CLASSES = {
    "triton.runtime.jit": "JITFunction",
    "triton.runtime.interpreter": "InterpretedFunction",
}
_is_wrapper_code: dict[CodeType, bool] = {}


def watch_direct_launches(
    with_grid: Callable[[Any, Any], Run], *, is_plain: bool, is_profiled: bool
) -> None:
    """Wraps `run`, in which all launches end.

    A profile times every launch there. Otherwise a direct launch is taken for a plain one.
    """

    def watch(class_name: str, module: ModuleType) -> None:
        kind = getattr(module, class_name)
        own = unwatched.get(kind.run, kind.run)
        run = own
        if is_profiled and IN_A_WORKER not in os.environ:
            run = _profiling(own)
        elif is_plain:
            run = _diverting(own, with_grid)
            unwatched[run] = own
        kind.run = run

    for module_name, class_name in KERNEL_CLASSES.items():
        wrapt.register_post_import_hook(partial(watch, class_name), module_name)


def _profiling(own: Run) -> Run:
    def run(jit: Any, *args: Any, **kwargs: Any) -> Any:
        from nosa_tune.search.autotune.profiling import profiled

        if kwargs.get("warmup"):
            return own(jit, *args, **kwargs)
        return untraced(profiled)(own, jit, args, kwargs)

    return run


def _diverting(own: Run, with_grid: Callable[[Any, Any], Run]) -> Run:
    def run(jit: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        # Otherwise someone's own `run` is calling this one.
        is_outermost = getattr(jit.run, "__func__", None) is run
        if warmup or not is_outermost or _is_in_a_wrapper(sys._getframe(1)):  # noqa: SLF001
            return own(jit, *args, grid=grid, warmup=warmup, **kwargs)
        return with_grid(jit, grid)(*args, **kwargs)

    return run


def _is_in_a_wrapper(caller: FrameType) -> bool:
    """Whether the caller is Triton, we or another autotuner, and so has chosen the config."""
    if caller.f_code not in _is_wrapper_code:
        from triton.runtime import KernelInterface

        is_known = str(caller.f_globals.get("__name__")).startswith(
            ("triton.", "nosa_tune.", "torch.")
        )
        _is_wrapper_code[caller.f_code] = is_known or isinstance(
            caller.f_locals.get("self"), KernelInterface
        )
    return _is_wrapper_code[caller.f_code]
