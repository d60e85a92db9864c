"""Runs the winner of one call on others, with ragged lengths and sizes that no tile divides."""

from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from triton.runtime import KernelInterface

from nosa_tune.benchmarks import libraries, other_calls, sglang_calls
from nosa_tune.search.autotune import patch
from nosa_tune.search.autotune.autotuned.state import tritons_own
from nosa_tune.search.core.checking import PoisonedAllocations

SEEDS = range(24)
NEAR_TILES = 1, 2, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129, 255, 257, 511, 513, 1000
Call = Callable[[Random], list[Tensor]]


def _lengths(random: Random, count: int = 5) -> list[int]:
    return [*random.choices(NEAR_TILES, k=count - 1), random.randrange(100, 1500)]


def _lora(call: Callable[..., list[Tensor]]) -> Call:
    return lambda random: call(
        lengths=_lengths(random),
        ranks=random.choices([8, 16, 24, 48, 64], k=3),
        hidden=random.choice([1040, 2880, 4096]),
    )


def _unified_attention(random: Random) -> list[Tensor]:
    queries = _lengths(random)
    keys = [count + random.choice([0, *NEAR_TILES]) for count in queries]
    return libraries.unified_attention(queries, keys)


CALLS: dict[str, Call] = {
    "attention-prefill": _unified_attention,
    "sglang-lora-shrink": _lora(sglang_calls.lora_shrink),
    "sglang-lora-expand": _lora(sglang_calls.lora_expand),
    "sglang-extend": lambda random: sglang_calls.extend_attention(
        cached=[0, *_lengths(random, 4)], new=_lengths(random)
    ),
    "sglang-decode": lambda random: sglang_calls.decode_attention(_lengths(random)),
    "mamba-state-update": lambda random: other_calls.mamba_state_update(
        batch=random.randrange(1, 70), channels=random.choice([5, 24, 63, 64, 65, 100])
    ),
    "unsloth-fp8": lambda random: other_calls.unsloth_fp8_product(
        rows=random.randrange(128, 1500),
        columns=random.choice([144, 1000, 2880]),
        depth=random.choice([400, 1040, 4096]),
    ),
}


class Outcome(NamedTuple):
    results: list[Tensor]
    kernels: list[Any]  # the compiled ones that it launched


def _outcome(call: Call, seed: int, getitem: Callable[..., Any]) -> Outcome:
    kernels = []

    def watched(kernel: Any, grid: Any) -> Callable[..., None]:
        return lambda *args, **kwargs: kernels.append(getitem(kernel, grid)(*args, **kwargs))

    torch.manual_seed(seed)
    with mock.patch.object(KernelInterface, "__getitem__", watched), PoisonedAllocations():
        return Outcome(call(Random(seed)), kernels)


def worst_row_error(got: Tensor, want: Tensor) -> float:
    """Returns the largest relative error of a row, so that one wrong row among thousands shows."""
    errors = (got.float() - want.float()).norm(dim=-1) / want.float().norm(dim=-1).clamp(min=1e-30)
    return errors.nan_to_num(torch.inf, torch.inf).max().item()


def table(names: Sequence[str]) -> Iterator[str]:
    if not names:
        return
    yield "\n| Call | Awkward calls | Those that ran the winner | The worst row's error |"
    yield "|---" * 4 + "|"
    for name in names:
        ran_winner = 0
        errors: list[float] = []
        for seed in SEEDS:
            as_written = _outcome(CALLS[name], seed, tritons_own["__getitem__"])
            tuned = _outcome(CALLS[name], seed, patch.with_grid)
            ran_winner += tuned.kernels != as_written.kernels
            errors += map(worst_row_error, tuned.results, as_written.results)
        yield f"| {name} | {len(SEEDS)} | {ran_winner} | {max(errors):.1e} |"
