"""`nosa_tune.autotune`."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import triton

from nosa_tune.errors import InputError
from nosa_tune.search.autotune import options
from nosa_tune.search.autotune.autotuned import methods
from nosa_tune.search.autotune.autotuned.state import state_of
from nosa_tune.search.autotune.candidates import changed
from nosa_tune.search.autotune.launch import reference_inputs
from nosa_tune.search.autotune.options import Paths
from nosa_tune.search.autotune.spaces import check_names
from nosa_tune.utils.space import Space


class Autotuner(triton.runtime.Autotuner):
    run = methods.run


def autotune(
    configs: Sequence[triton.Config] = (),
    key: Sequence[str] = (),
    prune_configs_by: dict[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    space: Space | Mapping[str, Any] | None = None,
    winners: Paths | None = None,
    reference: Callable[..., Any] | None = None,
    tolerance: float | None = None,
    buckets: bool | Sequence[str] | None = None,
    widen: bool | None = None,
    trials: int | None = None,
    tune: bool | None = None,
    timeout: float | None = None,
    db: str | os.PathLike[str] | None = None,
) -> Callable[[Any], Autotuner]:
    """`triton.autotune`, with configs compiled in parallel, checked, measured apart, and stored.

    Args:
        space: in place of `configs`, each name's choices. `trials` (40) of them are tried.
        winners: exports, or folders of them, from the kernel's own folder. They are only read.
        reference: takes some of the kernel's arguments by name, and writes the right outputs.
        tolerance: the largest relative error that is right. By default it follows the float type.
        buckets: rounds the integers in `key`, or those named, up to 1, 2, 3, 4, 6, 8, 12, ...
        widen: also tries `trials` (24) configs with warps and stages that are not listed.
        tune: if False, a new key takes the nearest stored winner, or else the first config.
        timeout: the seconds (30) after which a config counts as hung.
    """
    if space is not None:
        space = Space.of(space)
        if configs or not space.axes:
            raise InputError("a space needs some choices, and takes the place of configs")
        first_choices = {name: choices[0] for name, choices in space.axes.items()}
        configs = [changed(triton.Config({}), first_choices)]
    own = options.given(
        reference=reference,
        tolerance=tolerance,
        buckets=buckets,
        widen=widen,
        trials=trials,
        tune=tune,
        timeout=timeout,
        db=db,
        space=space,
    )

    def decorate(kernel: Any) -> Autotuner:
        if not hasattr(kernel, "arg_names"):
            raise InputError("nosa_tune.autotune must stand above triton.jit")
        if reference is not None:
            reference_inputs(reference, kernel.arg_names)
        bucketed = () if isinstance(buckets, bool | None) else buckets
        unknown = [name for name in bucketed if name not in key]
        if unknown:
            raise InputError(f"buckets names {unknown[0]!r}, which is not in key")
        autotuner = Autotuner(
            kernel,
            kernel.arg_names,
            configs,
            key,
            reset_to_zero,
            restore_value,
            pre_hook=pre_hook,
            post_hook=post_hook,
            prune_configs_by=prune_configs_by,
            warmup=warmup,
            rep=rep,
            use_cuda_graph=use_cuda_graph,
            do_bench=do_bench,
            cache_results=cache_results,
        )
        if isinstance(space, Space):
            check_names(space, autotuner.base_fn.__name__, kernel.arg_names, key)
        folder = Path(autotuner.base_fn.__code__.co_filename).parent
        state_of(autotuner).options = own | options.given(winners=options.paths(winners, folder))
        return autotuner

    return decorate
