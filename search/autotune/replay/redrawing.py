"""Other data for the same call.

A warm-up's zeros, or scales that are all equal, can make a wrong config look right.

The new data stay as close to the call's own as they can, since a kernel may need a sign or a range.
Integers that the kernel uses as indices or lengths never change.
"""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from nosa_tune.search.autotune.replay.comparing import bits, finite, wide
from nosa_tune.search.autotune.replay.memory import Area, Effect, Memory, MemoryState

# The share of itself by which each float moves, at most, when a result's spread is measured.
JITTER = 1 / 8
SCALAR = 0.5  # in place of a float argument that is zero, as a learning rate is at first
Probe = Callable[[MemoryState], Effect]  # launches something that is likely to be right


def redrawn(
    memory: Memory,
    probe: Probe,
    *,
    indices: Collection[str],
    zero_scalars: Collection[str],
    keeps_zero_outputs: bool,
) -> MemoryState:
    """Draws other data.

    With `keeps_zero_outputs`, zeros that the kernel writes over stay, since it may add to them.
    """
    start = memory.copy_of(memory.real)
    start.is_redrawn = True
    start.scalars = dict.fromkeys(zero_scalars, SCALAR)
    real = memory.real.tensors
    for name, tensor in start.tensors.items():
        if not tensor.is_floating_point() and name not in indices:
            _vary_if_constant(tensor)

    _draw_floats(start, real, _near)
    outcome = probe(start)
    faults = _count_not_finite(outcome)
    if faults:  # a logarithm of a negative number, say
        _draw_floats(start, real, _positive)
        positive_outcome = probe(start)
        if _count_not_finite(positive_outcome) < faults:
            outcome = positive_outcome
        else:
            _draw_floats(start, real, _near)

    if keeps_zero_outputs:
        _put_zeros_back(
            start, real, [area.tensor for area in outcome.written if not area.is_outside], probe
        )
    return start


def jitter(contents: MemoryState, seed: int) -> None:
    for index, tensor in enumerate(contents.floats.values()):
        factors = _uniform(tensor, 1 - JITTER, 1 + JITTER, seed=1000 * (1 + seed) + index)
        largest = torch.finfo(tensor.dtype).max
        values = wide(tensor)
        tensor.copy_(
            factors.mul_(values).clamp_(-largest, largest).where(values.isfinite(), values)
        )


def is_blank(contents: Tensor, before: Tensor) -> bool:
    """Whether all that a launch wrote is zero or not finite."""
    written = bits(contents) != bits(before)
    return not (written & (finite(wide(contents)) != 0)).any()


def _draw_floats(
    start: MemoryState, real: Mapping[str, Tensor], draw: Callable[[Tensor, int], Tensor]
) -> None:
    for seed, (name, tensor) in enumerate(start.floats.items()):
        tensor.copy_(draw(wide(real[name]), seed))


def _near(values: Tensor, seed: int) -> Tensor:
    """Shrinks each value by up to a half. Zeros and constant tensors give way to noise."""
    noise = _uniform(values, -1, 1, seed)
    lowest, highest = (bound.item() for bound in values.aminmax())
    if not lowest < highest:  # or it holds NaN, as new memory may
        is_ordinary = lowest == highest and 1e-4 < abs(lowest) < 1e4
        return noise * lowest if is_ordinary else noise
    shrunk = values * (0.75 + 0.25 * noise)
    nonzeros = values.count_nonzero().item()
    if nonzeros == values.numel():
        return shrunk
    typical_size = finite(values).abs_().clamp_(max=1).sum() / nonzeros
    if lowest >= 0 or highest <= 0:
        noise = noise.abs_() * (1 if lowest >= 0 else -1)
    return shrunk.where(values != 0, noise * typical_size)


def _positive(values: Tensor, seed: int) -> Tensor:
    return _uniform(values, 0.25, 1, seed)


def _vary_if_constant(tensor: Tensor) -> None:
    """Redraws a constant tensor of integers that are only data, such as quantised weights."""
    raw = bits(tensor)
    if raw.numel() > 1 and raw.min() == raw.max():
        generator = torch.Generator(tensor.device).manual_seed(0)
        stop = 2 if tensor.dtype == torch.bool else 64
        raw.copy_(
            torch.randint(stop, raw.shape, generator=generator, device=raw.device, dtype=raw.dtype)
        )


def _put_zeros_back(
    start: MemoryState, real: Mapping[str, Tensor], outputs: list[str], probe: Probe
) -> None:
    """Restores the outputs' zeros, unless the kernel then has nothing to write there."""
    zeros = {name: bits(real[name]) == 0 for name in outputs}
    drawn = {name: start.tensors[name].clone() for name in outputs if zeros[name].any()}
    if not drawn:
        return
    for name in drawn:
        bits(start.tensors[name]).masked_fill_(zeros[name], 0)
    outcome = probe(start)
    for name, values in drawn.items():
        contents = outcome.contents.get(Area(name))
        if contents is None or is_blank(contents, start.tensors[name]):
            start.tensors[name].copy_(values)


def _count_not_finite(outcome: Effect) -> int:
    results = (contents for area, contents in outcome.contents.items() if not area.is_outside)
    return sum(
        int((~wide(contents).isfinite()).sum())
        for contents in results
        if contents.is_floating_point()
    )


def _uniform(like: Tensor, low: float, high: float, seed: int) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(seed)
    dtype = torch.promote_types(torch.float32, like.dtype) if like.itemsize > 1 else torch.float32
    return torch.empty(like.shape, dtype=dtype, device=like.device).uniform_(
        low, high, generator=generator
    )
