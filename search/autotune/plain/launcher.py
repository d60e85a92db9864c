"""Every plain launch comes through here, so a known key must cost next to nothing."""

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from operator import itemgetter
from typing import Any

import msgspec
import torch
from triton.backends.nvidia.compiler import CUDAOptions
from triton.compiler import CompilationError
from triton.runtime import Heuristics, JITFunction
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.interpreter import InterpretedFunction

from nosa_tune.errors import InputError
from nosa_tune.search.autotune import options, summary
from nosa_tune.search.autotune.analysis.tiles.following import Follower
from nosa_tune.search.autotune.arguments import share_memory
from nosa_tune.search.autotune.autotuned.state import unwatched
from nosa_tune.search.autotune.deciding import decide
from nosa_tune.search.autotune.decision import Decision, KernelHistory, Scope, Untunable
from nosa_tune.search.autotune.dynamo import untraced
from nosa_tune.search.autotune.exports import read_exports
from nosa_tune.search.autotune.kernel import Kernel, Keywords
from nosa_tune.search.autotune.launch import Launch, sizes_in
from nosa_tune.search.autotune.naming import full_name
from nosa_tune.search.autotune.plain.binding import binder
from nosa_tune.search.autotune.plain.describing import describe
from nosa_tune.search.autotune.spaces import declared_for
from nosa_tune.search.autotune.summary import TableRow
from nosa_tune.search.core.workers.fork_server import IN_A_WORKER

Arguments = tuple[Any, ...]  # every one, in the kernel's order
# The sizes of one signature, after which new ones run as written, with no look in the database.
MOST_SIZES = 256


@dataclass(slots=True)
class Treatment:
    """What is done with the launches of one signature, or of one size."""

    row: TableRow
    changes: Keywords = field(default_factory=dict)
    moves_constants: bool = False
    # The constants that the heuristics and the grid get to see.
    checked_moves: Keywords = field(default_factory=dict)
    follow: Follower | None = None  # gives the grid for the other constants, which are free tiles
    # A launch that was written for one warp may rely on its order, even between two arguments that
    # share memory.
    needs_distinct_tensors: bool = False
    # Where the decision does not hold for the whole signature: the treatment for each of its sizes
    # that has one.
    by_sizes: "dict[Hashable, Treatment] | None" = None
    sizes_of: Callable[[Arguments], Hashable] = len


def launcher_of(wrapped: Any) -> "Launcher | None":
    """Makes a kernel's launcher.

    It returns None for an autotuner, for a wrapper or subclass that we do not know, and for
    templates.
    """
    jit = wrapped
    while type(jit) is Heuristics:
        jit = jit.fn
    if type(jit) not in (JITFunction, InterpretedFunction) or IN_A_WORKER in os.environ:
        return None
    kernel = Kernel(wrapped)
    name = full_name(jit.fn)
    usual_kinds = all(
        parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        for parameter in kernel.parameters.values()
    )
    if name.startswith("nosa_tune.kernel_templates.") or not usual_kinds:
        return None

    chosen = options.in_force({}).for_kernel(name)
    if chosen.takes_plain_launches:
        return Launcher(kernel, chosen)
    if any(
        winner.template.partition("#")[0] == name for winner in read_exports(chosen.winners).winners
    ):
        # An export is all that production needs.
        return Launcher(kernel, msgspec.structs.replace(chosen, tune=False))
    return None


class Launcher:
    def __init__(self, kernel: Kernel, chosen: options.Options) -> None:
        self.treatments: dict[Hashable, Treatment] = {}
        self._kernel = kernel
        self._jit = kernel.jit
        self._options = chosen
        self._history = KernelHistory()
        self._places = {name: place for place, name in enumerate(kernel.parameters)}
        self._declared = declared_for(
            kernel.jit.fn, chosen.spaces, kernel.parameters, kernel.parameters
        )
        declared_names = [*self._declared.names, *self._declared.needs] if self._declared else []
        self._bind = binder(
            kernel.jit.fn.__name__, kernel.parameters, exact={*kernel.constants, *declared_names}
        )

        # An argument that is named like an option also sets it, but only if it goes by name.
        knows_the_options = not (torch.version.hip or torch.version.xpu)
        is_named_like_an_option = any(
            option.name in kernel.parameters for option in fields(CUDAOptions)
        )
        has_keyword_only = any(
            parameter.kind == parameter.KEYWORD_ONLY for parameter in kernel.parameters.values()
        )
        self._needs_names = is_named_like_an_option or has_keyword_only or not knows_the_options
        self._is_indirect = self._needs_names or bool(kernel.rules)
        self._bind_and_launch = partial(partial, self._bind, self._launch)

    def on(self, grid: Any) -> Callable[..., Any]:
        """`kernel[grid]`.

        A function with `**kwargs` copies them, so most launches go straight to `_bind`.
        """
        if self._is_indirect or self._jit.pre_run_hooks:
            return partial(self._launch_by_name, grid)
        return self._bind_and_launch(grid)

    def _launch_by_name(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._kernel.rules:
            named = self._kernel.named(args, kwargs) | {"grid": grid, "warmup": False}
            for name, rule in self._kernel.rules:
                named[name] = kwargs[name] = rule(named)
        if not (self._needs_names or self._jit.pre_run_hooks):
            return self._bind(self._launch, grid, *args, **kwargs)

        def launch_as_given(
            grid: Any, signature: Hashable, arguments: Arguments, _: Keywords
        ) -> Any:
            return self._launch(grid, signature, args, kwargs, arguments)

        return self._bind(launch_as_given, grid, *args, **kwargs)

    def _launch(
        self,
        grid: Any,
        signature: Hashable,
        args: Arguments,
        kwargs: Keywords,
        arguments: Arguments | None = None,
    ) -> Any:
        """`arguments` are all of them in order, if `args` are not."""
        run = self._jit.run
        if getattr(run, "__func__", None) in unwatched:
            run = unwatched[run.__func__].__get__(self._jit)
        try:
            treatment = self.treatments.get(signature)
        except TypeError:  # a constant that cannot be hashed
            return run(*args, grid=grid, warmup=False, **kwargs)
        if treatment is not None and treatment.by_sizes is not None:
            treatment = treatment.by_sizes.get(
                (treatment.sizes_of(arguments or args), None if callable(grid) else tuple(grid))
            )
        if treatment is None:
            treatment = untraced(self._new_treatment)(
                grid, signature, args, kwargs, arguments or args
            )
        treatment.row.count[0] += 1

        changes = treatment.changes
        if changes and not (treatment.needs_distinct_tensors and share_memory(arguments or args)):
            try:
                if not treatment.moves_constants:
                    return run(*args, grid=grid, warmup=False, **kwargs | changes)
                if treatment.checked_moves and self._kernel.rules:
                    changes = changes | self._kernel.following(
                        args, kwargs, treatment.checked_moves
                    )
                moved_grid = (
                    self._grid_for(treatment, grid, arguments or args) if treatment.follow else grid
                )
                if moved_grid is not None:
                    positional, keywords = self._with_constants(args, kwargs, changes)
                    return run(*positional, grid=moved_grid, warmup=False, **keywords)
            except (CompilationError, OutOfResources, PTXASError):  # before anything ran
                treatment.changes = {}
                treatment.row.as_written("its winner does not compile for every size in its bucket")
        return run(*args, grid=grid, warmup=False, **kwargs)

    def _grid_for(self, treatment: Treatment, grid: Any, arguments: Arguments) -> Any:
        """Works out the grid for the moved tiles, or returns None if a guard fails.

        The launch's own function sees the tiles as written, and the formula does the rest.
        """
        assert treatment.follow
        if callable(grid):
            grid = grid(dict(zip(self._places, arguments, strict=True)) | treatment.checked_moves)
        return treatment.follow(grid, arguments)

    def _with_constants(
        self, args: Arguments, kwargs: Keywords, changes: Keywords
    ) -> tuple[Sequence[Any], Keywords]:
        """Puts each changed value in the place of the one that it replaces."""
        positional = list(args)
        keywords = kwargs.copy()
        count = len(args)
        for name, value in changes.items():
            place = self._places.get(name, count)
            if place < count:
                positional[place] = value
            else:
                keywords[name] = value
        return positional, keywords

    def _new_treatment(
        self,
        grid: Any,
        signature: Hashable,
        args: Arguments,
        kwargs: Keywords,
        arguments: Arguments,
    ) -> Treatment:
        outer = self.treatments.get(signature)
        if outer and outer.by_sizes and len(outer.by_sizes) >= MOST_SIZES:
            return self._as_written(f"{MOST_SIZES} of its sizes have been met in this process")
        try:
            keywords = kwargs | {"grid": grid, "warmup": False}
            launch = describe(
                kernel=self._kernel,
                args=args,
                kwargs=keywords,
                declared=self._declared,
                options=self._options,
                history=self._history,
            )
            decision = decide(launch)
            treatment = self._treatment_of(launch, decision)
            scope = decision.scope
        except InputError:
            raise
        except Exception as error:  # tuning is a favour, and must not end the program
            summary.totals.update(untuned=1)
            treatment = self._as_written(str(error).partition("\n")[0])
            scope = error.scope if isinstance(error, Untunable) else Scope.KEY

        if scope == Scope.KEY:
            self.treatments[signature] = treatment
        elif scope == Scope.SIZES:
            outer = outer or Treatment(
                treatment.row, by_sizes={}, sizes_of=self._reader_of_sizes(arguments)
            )
            assert outer.by_sizes is not None
            outer.by_sizes[outer.sizes_of(arguments), None if callable(grid) else tuple(grid)] = (
                treatment
            )
            self.treatments[signature] = outer
        return treatment

    def _treatment_of(self, launch: Launch, decision: Decision) -> Treatment:
        candidate = decision.candidate
        written_warps = (candidate.listed_as or candidate).values.get("num_warps")
        formulas = launch.following(candidate)
        return Treatment(
            row=summary.row_of(launch, decision),
            changes=candidate.changes,
            moves_constants=candidate.moves_constants,
            checked_moves=launch.checked_moves(candidate),
            follow=formulas.compiled(self._jit.arg_names) if formulas else None,
            needs_distinct_tensors=written_warps == 1 and bool(candidate.changes.get("num_warps")),
        )

    def _as_written(self, reason: str) -> Treatment:
        return Treatment(summary.row_as_written(self._kernel.name, reason))

    def _reader_of_sizes(self, arguments: Arguments) -> Callable[[Arguments], Hashable]:
        """Makes what picks out the values that `Launch.sizes` holds.

        The kinds of the arguments are the same for a whole signature.
        """
        steering = self._kernel.roles.steering - {*self._kernel.constants}
        places = [
            self._places[name]
            for name in steering
            if sizes_in(arguments[self._places[name]]) is not None
        ]
        if places and all(type(arguments[place]) is int for place in places):
            return itemgetter(*places)
        return lambda arguments: tuple(sizes_in(arguments[place]) for place in places)
