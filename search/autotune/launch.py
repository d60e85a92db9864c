"""One launch whose config is not known yet.

Both front ends describe it so, and `decide` needs nothing else.
"""

import inspect
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any

import torch

from nosa_tune.db.evidence import Standard
from nosa_tune.db.values import Choices, Json
from nosa_tune.errors import InputError
from nosa_tune.search.autotune.analysis.tiles.finding import Tiles
from nosa_tune.search.autotune.analysis.tiles.following import Following, following
from nosa_tune.search.autotune.arguments import is_all_zeros
from nosa_tune.search.autotune.candidates import Candidate, Candidates
from nosa_tune.search.autotune.decision import KernelHistory, Scope
from nosa_tune.search.autotune.kernel import Kernel, Keywords
from nosa_tune.search.autotune.keys import GRID
from nosa_tune.search.autotune.moving import constants_in, doubted, free_among
from nosa_tune.search.autotune.naming import stored_form
from nosa_tune.search.autotune.options import Options
from nosa_tune.search.core.checking import tensors_in
from nosa_tune.search.core.workers.fork_server import IN_A_WORKER
from nosa_tune.utils.buckets import bucket
from nosa_tune.utils.fingerprint import VALUES, digest, fingerprint
from nosa_tune.utils.text import pairs

Hook = Callable[..., Any]
# The configs that a search adds by default.
OPTION_TRIALS = 24  # with warps and stages alone
SPACE_TRIALS = 40  # in an author's own space
TILE_TRIALS = 80  # with constants too, which come after warps and stages
LARGEST_TOLERANCE = 1e15  # that can be stored


@dataclass(frozen=True)
class TrialHooks:
    """The arguments of `triton.autotune` that act around each trial launch."""

    reset_to_zero: Sequence[str] = ()
    restore_value: Sequence[str] = ()
    pre_hook: Hook | None = None
    post_hook: Hook | None = None
    do_bench: Hook | None = None


@dataclass(frozen=True, kw_only=True)
class Launch:
    kernel: Kernel
    args: tuple[Any, ...]
    kwargs: Keywords  # with the grid
    device: torch.device

    key: Json  # launches with equal keys share a winner
    scalable: frozenset[str]  # the names in the key in which a borrowed winner's may differ
    # The names in the key that are rounded up at the user's wish.
    bucketed_names: list[str] = field(default_factory=list)
    fingerprint: str  # a winner is stale once this has changed
    judged_code: str  # the fingerprint of all that decides one config's result or time

    candidates: Candidates
    find_tiles: Callable[[], Tiles]  # called only if a constant is to move
    declares_space: bool  # whether its author or a file says what may move
    # The configs that a search may measure, or 0 if it measures just the listed ones.
    trial_limit: int
    standard: Standard
    hooks: TrialHooks = field(default_factory=TrialHooks)

    options: Options
    history: KernelHistory
    # The candidates that Triton could not launch for this very call.
    refused: frozenset[Candidate] = frozenset()

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def identity(self) -> tuple[tuple[str, Any], ...]:
        """Its key, hashable."""
        return tuple(sorted(self.key.items()))

    @property
    def shown_key(self) -> Json:
        """The part of its key that tells a reader which launch it is."""
        return {name: value for name, value in self.key.items() if name in self.scalable}

    @property
    def title(self) -> str:
        return f"{self.name} for {pairs(self.shown_key if self.is_plain else self.key)}"

    @property
    def is_plain(self) -> bool:
        return self.standard == Standard.AS_WRITTEN

    @property
    def has_a_choice(self) -> bool:
        """Whether it has more than one config, or a reference to check its one against."""
        return (
            len(self.candidates.listed) > 1
            or self.trial_limit > 0
            or self.standard == Standard.REFERENCE
        )

    @property
    def is_captured(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    @property
    def may_use_workers(self) -> bool:
        """It may not if it only compiles, or if a worker itself makes it."""
        return not self.kwargs.get("warmup") and IN_A_WORKER not in os.environ

    @property
    def may_tune(self) -> bool:
        return self.options.tune and not self.options.check and self.may_use_workers

    @property
    def choices(self) -> Choices:
        """The space that a search would try.

        Where nothing is searched, no winner is stale for a lack of it.
        """
        return self.candidates.choices if self.trial_limit and self.may_tune else {}

    @property
    def stored_tolerance(self) -> float | None:
        tolerance = self.options.tolerance
        return None if tolerance is None else min(tolerance, LARGEST_TOLERANCE)

    @cached_property
    def arguments(self) -> Keywords:
        """The arguments that the caller gave, in the kernel's order."""
        given = self.kernel.named(self.args, self.kwargs)
        return {name: given[name] for name in self.kernel.jit.arg_names if name in given}

    @cached_property
    def sizes(self) -> Json:
        """All that tells this call's sizes from another's. A check holds for these alone."""
        sizes = {
            name: stored_form(value)
            for name, value in exact_sizes(self.kernel, self.arguments).items()
        }
        if self.standard == Standard.REFERENCE:  # which reads the tensors' shapes
            sizes |= {name: stored_form(tensor) for name, tensor in tensors_in(self.arguments)}
        if self.is_plain:
            sizes[GRID] = stored_form(self.grid_of(self.candidates.default))
        else:
            sizes |= {
                name: stored_form(self.arguments[name])
                for name in self.kernel.constants
                if name in self.arguments
            }
        return sizes

    @cached_property
    def measured_as(self) -> str:
        """Measurements count only for the same sizes and constants, which a key may leave out."""
        fixed = {
            name: stored_form(value)
            for name, value in self.arguments.items()
            if not isinstance(value, int | float) or name in self.kernel.constants
        }
        circumstances = [self.options.tolerance, fixed, self.sizes, self.zero_indices]
        return f"{self.kernel.code}-{digest([self.judged_code, str(circumstances)])}"

    @cached_property
    def zero_indices(self) -> list[str]:
        """The tensors of indices or lengths that are all zeros.

        Nothing can be read while a graph is captured.
        """
        if self.is_captured or not self.may_use_workers:
            return []
        integers = {
            name: tensor
            for name, tensor in tensors_in(self.arguments)
            if not tensor.is_floating_point()
        }
        return [
            name
            for name, tensor in integers.items()
            if self.holds_indices(name) and is_all_zeros(tensor)
        ]

    @cached_property
    def tiles(self) -> Tiles:
        return self.find_tiles()

    def free_moves(self, candidate: Candidate) -> dict[str, int]:
        """Picks the tiles that the candidate moves, and that are right at every length."""
        if not candidate.moves_constants:
            return {}
        moves = free_among(candidate.changes, self.tiles)
        # The analysis took the heuristics' values as they are.
        if self.is_plain and self.kernel.rules:
            named = self.kernel.named(self.args, self.kwargs)
            followed = self.kernel.following(self.args, self.kwargs, moves)
            if any(
                value != named.get(name) for name, value in followed.items() if name not in moves
            ):
                return {}
        return moves

    def checked_moves(self, candidate: Candidate) -> Keywords:
        """Picks its other moved constants, which only a check at each size can vouch for."""
        free = self.free_moves(candidate)
        return {
            name: value
            for name, value in constants_in(candidate.changes).items()
            if name not in free
        }

    def permits(self, candidate: Candidate) -> bool:
        """Whether each moved constant is right at every length, or can be checked at each."""
        if self.options.space:
            return True
        return not any(
            doubted(name, self.kernel, self.tiles) for name in self.checked_moves(candidate)
        )

    def following(self, candidate: Candidate) -> Following | None:
        """Gives the formulas for its grid, or None if the launch's own serves at every size."""
        moves = self.free_moves(candidate) if self.is_plain else {}
        return following(self.tiles, moves) if moves else None

    def scope_of(self, candidate: Candidate) -> Scope:
        """Says for which later launches the candidate holds.

        An author vouches for a config at any size. A reference's word, or a moved constant's check,
        is for one size.
        """
        moves_unvouched_constants = not self.options.space and self.checked_moves(candidate)
        return (
            Scope.SIZES
            if self.standard == Standard.REFERENCE or moves_unvouched_constants
            else Scope.KEY
        )

    def holds_indices(self, tensor: str) -> bool:
        """Whether a tensor's contents steer the kernel.

        Its name may be that of a tuple's item, as in `tables[0]`.
        """
        return re.split(r"[.\[]", tensor)[0] in self.kernel.roles.indices

    def keywords_of(self, candidate: Candidate) -> Keywords:
        """What a config adds to the call.

        For a plain launch, that is nothing where a moved tile's guard fails.
        """
        if not self.is_plain:
            return candidate.config.all_kwargs()
        checked = self.checked_moves(candidate)
        if checked:  # the heuristics have already run, and must follow
            checked = self.kernel.following(self.args, self.kwargs, checked)
        keywords = candidate.changes | checked
        formulas = self.following(candidate)
        if formulas is None:
            return keywords
        named = self.kernel.defaults | self.kernel.named(self.args, self.kwargs) | checked
        follow = formulas.compiled(self.kernel.jit.arg_names)
        grid = follow(
            evaluated(self.kwargs["grid"], named),
            [named[name] for name in self.kernel.jit.arg_names],
        )
        return {} if grid is None else keywords | {"grid": grid}

    def grid_of(self, candidate: Candidate) -> tuple[int, ...]:
        named = (
            self.kernel.defaults
            | self.kernel.named(self.args, self.kwargs)
            | self.keywords_of(candidate)
        )
        return evaluated(named["grid"], named)


def bucketed(key: Json, names: Collection[str]) -> Json:
    """Rounds these integers of the key up to their buckets."""
    return {
        name: bucket(size) if name in names and type(size) is int and size > 0 else size
        for name, size in key.items()
    }


def exact_sizes(kernel: Kernel, arguments: Keywords) -> Keywords:
    """Picks the integers, also in tuples and descriptors, that steer what the kernel touches."""
    steering = kernel.roles.steering
    sizes = {name: sizes_in(value) for name, value in arguments.items() if name in steering}
    return {
        name: size
        for name, size in sizes.items()
        if size is not None and name not in kernel.constants
    }


def sizes_in(value: Any) -> Any:
    if isinstance(value, Integral):
        return value
    if isinstance(value, tuple):
        return tuple(map(sizes_in, value))
    if hasattr(value, "block_shape"):  # a tensor descriptor
        return *value.shape, *value.strides
    return None


def evaluated(grid: Any, named: Keywords) -> tuple[int, ...]:
    return tuple(map(int, grid(named) if callable(grid) else grid))


def fingerprint_of_grid(grid: Any) -> str:
    """Digests a grid's function. The sizes that it holds are the call's, and no part of it."""
    return fingerprint(grid, ignoring=VALUES) if callable(grid) else ""


def wants_equal_bits() -> bool:
    """Whether the program has asked PyTorch or vLLM for results that never vary."""
    batch_invariance = os.environ.get("VLLM_BATCH_INVARIANT", "0").strip().lower()
    return torch.are_deterministic_algorithms_enabled() or batch_invariance not in (
        "",
        "0",
        "false",
    )


def reference_inputs(reference: Callable[..., Any], arguments: Sequence[str]) -> list[str]:
    """Lists the kernel's arguments that the reference takes."""
    if not callable(reference):
        raise InputError(f"the reference must be a function, not {reference!r}")
    taken = inspect.signature(reference).parameters
    for name, parameter in taken.items():
        is_required = (
            parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD
        )
        if is_required and name not in arguments:
            raise InputError(
                f"the reference takes {name!r}, but the kernel's arguments are "
                f"{', '.join(arguments)}"
            )
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in taken.values())
    return [name for name in arguments if takes_all or name in taken]
