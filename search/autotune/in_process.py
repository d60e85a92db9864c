"""Timing in the caller's process, as Triton does, for a call that cannot go to a worker."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from nosa_tune.search.autotune.candidates import Candidate
from nosa_tune.search.autotune.decision import Basis, Decision, Untunable
from nosa_tune.search.autotune.launch import Launch
from nosa_tune.search.autotune.replay.launching import around_a_trial
from nosa_tune.search.autotune.replay.testbed import QUANTILES
from nosa_tune.search.core.checking import tensors_in
from nosa_tune.search.core.timing import quantiles_of
from nosa_tune.utils import host

# These are raised before anything runs.
UNLAUNCHABLE = OutOfResources, CompileTimeAssertionFailure, PTXASError


def fastest(launch: Launch, candidates: Sequence[Candidate]) -> Decision:
    started = time.monotonic()
    with _put_back_afterwards(launch):
        times_us = {candidate: _time_us(launch, candidate) for candidate in candidates}
    winner = min(times_us, key=times_us.__getitem__)
    return Decision(winner, Basis.TUNED, seconds=time.monotonic() - started, times_us=times_us)


def _time_us(launch: Launch, candidate: Candidate) -> float:
    keywords = launch.kwargs | candidate.config.all_kwargs()
    named = launch.kernel.named(launch.args, keywords)

    def trial() -> None:
        if candidate.config.pre_hook:
            candidate.config.pre_hook(named)
        with around_a_trial(launch.hooks, named):
            launch.kernel.wrapped.run(*launch.args, **keywords)

    usual_timer = (
        triton.testing.do_bench
        if launch.device.type == "cuda"
        else partial(quantiles_of, device=launch.device)
    )
    try:
        milliseconds = (launch.hooks.do_bench or usual_timer)(trial, quantiles=QUANTILES)
    except UNLAUNCHABLE:
        return math.inf
    return 1e3 * float(np.ravel(milliseconds)[0])


@contextmanager
def _put_back_afterwards(launch: Launch) -> Iterator[None]:
    """Restores whole storages, since a kernel gets bare pointers and may write beyond a view."""
    storages = {
        tensor.untyped_storage(): tensor.device for _, tensor in tensors_in(launch.arguments)
    }
    if 2 * sum(map(len, storages)) > host.free_memory():
        raise Untunable("its arguments can neither go to a worker nor be put back after a trial")
    memories = [
        torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
        for storage, device in storages.items()
    ]
    saved = [memory.to("cpu", copy=True) for memory in memories]
    try:
        yield
    finally:
        for memory, contents in zip(memories, saved, strict=True):
            memory.copy_(contents)
