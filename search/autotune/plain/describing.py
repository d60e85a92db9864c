"""A plain launch as a `Launch`, whose one listed config is the launch as written."""

import math
from functools import partial
from typing import Any

import torch
from triton import Config

from nosa_tune.db.evidence import Standard
from nosa_tune.db.values import Json
from nosa_tune.errors import InputError
from nosa_tune.search.autotune.candidates import FIXED, Candidates, changed
from nosa_tune.search.autotune.decision import KernelHistory, Scope, Untunable
from nosa_tune.search.autotune.kernel import Kernel, Keywords
from nosa_tune.search.autotune.keys import BITS, DTYPES, PROGRAMS, SPACE, UNIT_STRIDES
from nosa_tune.search.autotune.launch import (
    OPTION_TRIALS,
    TILE_TRIALS,
    Launch,
    evaluated,
    fingerprint_of_grid,
    wants_equal_bits,
)
from nosa_tune.search.autotune.moving import space_of
from nosa_tune.search.autotune.naming import dtypes_of, stored_form
from nosa_tune.search.autotune.options import Options
from nosa_tune.utils.fingerprint import digest
from nosa_tune.utils.space import Space

CHOICES = {"num_warps": (1, 2, 4, 8, 16, 32), "num_stages": (1, 2, 3, 4, 5, 6)}
USUAL = {"num_warps": 4, "num_stages": 3}  # Triton's


def describe(
    kernel: Kernel,
    args: tuple[Any, ...],
    kwargs: Keywords,
    declared: Space | None,
    options: Options,
    history: KernelHistory,
) -> Launch:
    """Describes the launch. `kwargs` has the grid, and what the heuristics gave."""
    device = kernel.device
    if device is None:
        raise Untunable("it is not on an NVIDIA GPU")
    if kwargs.get("launch_cooperative_grid"):
        raise Untunable("its programs must all fit the GPU at once")
    named = kernel.defaults | kernel.named(args, kwargs)
    grid = evaluated(kwargs["grid"], named)
    if not math.prod(grid):
        raise Untunable("its grid is empty", Scope.CALL if callable(kwargs["grid"]) else Scope.KEY)

    # An option that the kernel also takes as an argument is a constant, and no constant moves
    # unasked.
    free = {name: choices for name, choices in CHOICES.items() if name not in kernel.parameters}
    find_tiles = partial(kernel.tiles, named)
    added = declared or (space_of(find_tiles()) if options.find else FIXED)
    movable = Space(free | added.axes | added.derived, added.constraint)
    readable = {name: named[name] for name in added.needs if name in named}
    tensors = [name for name, value in readable.items() if isinstance(value, torch.Tensor)]
    if tensors:
        raise InputError(
            f"a function in the space of {kernel.name} takes {tensors[0]!r}, which is a tensor"
        )
    given = USUAL | {name: value for name, value in named.items() if value is not None}
    no_options = Config({}, num_warps=None, num_stages=None, num_ctas=None)
    written = changed(no_options, {name: given.get(name) for name in movable.names})

    sizes = sizes_of(kernel, named, grid)
    key = sizes | _fixed_part_of_key(kernel, named, readable)
    constants = [name for name in added.names if name in kernel.parameters]
    if constants:
        key[SPACE] = ",".join(constants)
    judged_code = digest([kernel.code, fingerprint_of_grid(kwargs["grid"])])
    return Launch(
        kernel=kernel,
        args=args,
        kwargs=kwargs,
        device=device,
        key=key,
        scalable=frozenset(sizes),
        fingerprint=judged_code,
        judged_code=judged_code,
        candidates=Candidates.of([written], movable=movable, given=readable),
        find_tiles=find_tiles,
        declares_space=declared is not None,
        trial_limit=1 + (options.trials or (TILE_TRIALS if added.axes else OPTION_TRIALS)),
        standard=Standard.AS_WRITTEN,
        options=options,
        history=history,
    )


def sizes_of(kernel: Kernel, named: Keywords, grid: tuple[int, ...]) -> Json:
    """Picks the integers that set the amount of work. A step, a seed or an offset is none."""
    sizes: Json = {}
    for name in sorted(kernel.roles.sizes - {*kernel.constants}):
        value = named.get(name)
        if isinstance(value, tuple):
            sizes |= {
                f"{name}[{index}]": _rounded_up(item)
                for index, item in enumerate(value)
                if type(item) is int
            }
        elif type(value) is int:
            sizes[name] = _rounded_up(value)
    return sizes | {PROGRAMS: _rounded_up(math.prod(grid))}


def _fixed_part_of_key(kernel: Kernel, named: Keywords, readable: Keywords) -> Json:
    """Picks all else that decides the compiled code: constants, options, dtypes and layouts."""
    key: Json = {}
    for name, value in named.items():
        is_an_option = name not in kernel.parameters and name not in ("grid", "warmup")
        is_read_by_the_space = name in readable and type(value) is not int
        if name in kernel.constants or is_an_option or is_read_by_the_space or value is None:
            key[name] = stored_form(value)
        elif hasattr(value, "block_shape"):  # a tensor descriptor
            key[name] = f"{value.base.dtype} in tiles of {list(value.block_shape)}"
        elif isinstance(value, tuple):
            key[name] = f"{len(value)} items ({dtypes_of(value)})"

    offsets = sorted(kernel.roles.offsets - kernel.roles.sizes - {*kernel.constants})
    unit_strides = [name for name in offsets if type(named.get(name)) is int and named[name] == 1]
    if unit_strides:
        key[UNIT_STRIDES] = ",".join(unit_strides)
    if wants_equal_bits():
        key[BITS] = "equal"
    return key | {DTYPES: dtypes_of(named.get(name) for name in kernel.parameters)}


def _rounded_up(size: int) -> int:
    return 1 << (size - 1).bit_length()
