"""`run --profile`: every Triton launch is counted, and the first few of each kind are timed."""

import time
from collections.abc import Callable, Hashable
from functools import partial
from statistics import median
from typing import Any

import torch

from nosa_tune.db.jobs import Line
from nosa_tune.search.autotune.kernel import Kernel, Keywords
from nosa_tune.search.autotune.launch import evaluated
from nosa_tune.search.autotune.naming import stored_form
from nosa_tune.search.autotune.plain.describing import sizes_of
from nosa_tune.search.autotune.summary import TableRow, call_site
from nosa_tune.utils.text import pairs

TIMED_LAUNCHES = 5
# The GPU is kept waiting for so long, so that the host's share of a launch is not timed.
BUSY_CYCLES = 2_000_000

_kernels: dict[int, Kernel] = {}
_kinds: dict[Hashable, tuple[TableRow, list[float]]] = {}


def profiled(run: Callable[..., Any], jit: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    """Makes a launch, and counts it. `kwargs` has the grid."""
    kernel = _kernels.get(id(jit)) or _kernels.setdefault(id(jit), Kernel(jit))
    launch = partial(run, jit, *args, **kwargs)
    named = kernel.defaults | kernel.named(args, kwargs)
    if kernel.device is None or not named.keys() >= {*jit.arg_names}:
        return launch()
    sizes = pairs(sizes_of(kernel, named, evaluated(kwargs["grid"], named)))
    kind = id(jit), call_site(), sizes, *(stored_form(named[name]) for name in kernel.constants)
    if kind not in _kinds:
        _kinds[kind] = TableRow(Line(kernel=kernel.name, sizes=sizes), is_profiled=True), []
    row, times_us = _kinds[kind]
    row.count[0] += 1

    on_gpu = kernel.device.type == "cuda"
    if len(times_us) >= TIMED_LAUNCHES or (on_gpu and torch.cuda.is_current_stream_capturing()):
        return launch()
    result, microseconds = _timed_on_gpu(launch) if on_gpu else _timed_on_host(launch)
    times_us.append(microseconds)
    row.update(after_us=median(times_us))
    return result


def _timed_on_gpu(launch: Callable[..., Any]) -> tuple[Any, float]:
    compiled = launch(warmup=True)
    if compiled is not None:
        compiled.run  # noqa: B018 (this loads it)
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(BUSY_CYCLES)  # noqa: SLF001
    start.record()
    result = launch()
    end.record()
    end.synchronize()
    return result, 1000 * start.elapsed_time(end)


def _timed_on_host(launch: Callable[..., Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    result = launch()
    return result, 1e6 * (time.perf_counter() - started)
