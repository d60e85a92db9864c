"""Putting the two front ends in the place of Triton's own methods.

It imports neither PyTorch nor Triton, so that patching costs a program nothing until it imports
them itself.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from nosa_tune.search.autotune import options, summary
from nosa_tune.search.autotune.autotuned import methods
from nosa_tune.search.autotune.autotuned.state import tritons_own
from nosa_tune.search.autotune.direct import watch_direct_launches
from nosa_tune.search.autotune.dynamo import untraced
from nosa_tune.search.autotune.spaces import read_spaces

# By a kernel's id: the kernel, and its `Launcher` if it is plain.
launchers: dict[int, tuple[Any, Any]] = {}


def patch_triton(
    *,
    plain: bool | None = None,
    find: bool | None = None,
    only: str | Sequence[str] | None = None,
    skip: str | Sequence[str] | None = None,
    spaces: str | os.PathLike[str] | None = None,
    winners: options.Paths | None = None,
    tolerance: float | None = None,
    buckets: bool | Sequence[str] | None = None,
    widen: bool | None = None,
    trials: int | None = None,
    tune: bool | None = None,
    timeout: float | None = None,
    db: str | os.PathLike[str] | None = None,
) -> None:
    """Tunes every `triton.autotune` kernel as `nosa_tune.autotune` does, now or once defined.

    The options replace those of an earlier call. They are `autotune`'s, and:
        plain: also tunes the warps and stages of kernels that have no autotuner.
        find: as `plain`, and also moves the tiles that it finds to be free, in any kernel.
        only, skip: tunes only, or never, the kernels whose names hold such a text.
        spaces: a Python file whose `SPACES` maps kernels' names to the constants that may move too.
    """
    chosen = options.given(
        plain=plain,
        find=find,
        only=[only] if isinstance(only, str) else only,
        skip=[skip] if isinstance(skip, str) else skip,
        spaces=spaces and Path(spaces).absolute(),
        winners=options.paths(winners, Path()),
        tolerance=tolerance,
        buckets=buckets,
        widen=widen,
        trials=trials,
        tune=tune,
        timeout=timeout,
        db=db,
    )
    if spaces:
        read_spaces(chosen["spaces"])
    if plain or find:
        summary.print_at_exit()
    options.for_all_kernels = chosen
    launchers.clear()
    wrapt.register_post_import_hook(_patch, "triton.runtime.autotuner")


def _patch(module: ModuleType) -> None:
    for name, method in (("run", methods.run), ("_bench", methods.bench)):
        if name not in tritons_own:
            tritons_own[name] = getattr(module.Autotuner, name)
            setattr(module.Autotuner, name, method)
    own = tritons_own.setdefault("__getitem__", module.KernelInterface.__getitem__)
    chosen = options.in_force({})
    module.KernelInterface.__getitem__ = (
        with_grid if chosen.takes_plain_launches or chosen.winners else own
    )
    watch_direct_launches(
        with_grid, is_plain=chosen.takes_plain_launches, is_profiled=chosen.profile
    )


def with_grid(kernel: Any, grid: Any) -> Callable[..., Any]:
    """Stands in for `kernel[grid]`. An autotuner does not use that, so only plain launches do."""
    known = launchers.get(id(kernel))
    if known is None:
        known = kernel, untraced(_launcher_of)(kernel)
        launchers[id(kernel)] = known
    _, launcher = known
    return launcher.on(grid) if launcher else tritons_own["__getitem__"](kernel, grid)


def _launcher_of(kernel: Any) -> Any:
    from nosa_tune.search.autotune.plain.launcher import launcher_of

    return launcher_of(kernel)
