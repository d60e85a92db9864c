"""The memory that a job needs, so that one that cannot fit is refused before it starts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.dispatch.plan import Plan
from nosa_tune.dispatch.schedule import Schedule
from nosa_tune.engine.wave import split_into_waves
from nosa_tune.errors import CapacityError
from nosa_tune.kv_cache.storage import Layout, Storage
from nosa_tune.utils import host


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return host.free_memory()
    free_in_driver, _ = torch.cuda.mem_get_info(device)
    free_in_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free_in_driver + free_in_torch


@dataclass(frozen=True)
class Need:
    """Bytes still to be allocated."""

    weights: int = 0
    cache: int = 0
    activations: int = 0
    logits: int = 0
    pinned: int = 0

    @classmethod
    def of_prefill(
        cls,
        shape: Architecture,
        storage: Storage,
        schedule: Schedule,
        plan: Plan,
        counts: Sequence[int],
        logit_rows: int,
    ) -> "Need":
        layout = storage.layout
        itemsize = storage.layout.dtype.itemsize
        lengths = [held + count for held, count in zip(storage.lengths, counts, strict=True)]
        cache, pinned = storage.bytes_to_reserve(lengths)
        waves = split_into_waves(counts)
        capacities = storage.capacities_for(lengths)
        tokens = max(sum(counts[wave.start : wave.stop]) for wave in waves)
        staging = 0
        if layout.offload:  # two layers of the largest wave lie on the device
            staging = (
                2
                * layout.block_bytes
                * max(sum(capacities[wave.start : wave.stop]) for wave in waves)
            )

        q_width = shape.q_heads * shape.head_dim
        chunk = min(tokens, plan.schedule.chunk)
        residual_stream = tokens * (
            (shape.hidden + 2 * shape.kv_heads * shape.head_dim) * itemsize + 4 * shape.head_dim
        )
        attention = schedule.attention_bytes(plan.schedule, plan.workload, tokens)
        mlp = chunk * (shape.hidden + 3 * shape.mlp) * itemsize
        logits = logit_rows * (4 * shape.vocab + 3 * q_width * itemsize)
        return cls(
            cache=cache,
            activations=staging + residual_stream + max(attention, mlp),
            logits=logits,
            pinned=pinned,
        )

    def check(self, device: torch.device, limit: int | None = None) -> None:
        """Raises unless it all fits what is free now, and `limit` bytes of the device."""
        on_host = device.type != "cuda"
        parts = {
            "weights": self.weights,
            "cache": self.cache + self.pinned if on_host else self.cache,
            "activations": self.activations,
            "logits": self.logits,
        }
        free = free_bytes(device) if limit is None else min(free_bytes(device), limit)
        if sum(parts.values()) > free:
            largest = max(parts, key=parts.__getitem__)
            remedy = {
                "weights": "use a smaller model or a larger device",
                "cache": "use fewer or shorter sequences"
                + ("" if on_host or self.pinned else ", or offload"),
                "activations": "use shorter sequences, or prefill them in pieces with cache=",
                "logits": "lower logits_to_keep",
            }[largest]
            raise CapacityError(
                f"this needs {gib(sum(parts.values()))} of {'host' if on_host else 'GPU'} memory "
                f"({gib(parts[largest])} for the {largest}), but {gib(free)} is free; {remedy}"
            )
        if not self.pinned:
            return
        free = host.free_memory()
        if self.pinned > free:
            raise CapacityError(
                f"the offloaded cache needs {gib(self.pinned)} of host memory, "
                f"but {gib(free)} is free; "
                "use fewer or shorter sequences"
            )


def check_cache_fits(layout: Layout, capacities: Sequence[int]) -> None:
    """Checks a cache with so many blocks for each sequence, and allocates nothing."""
    on_device, pinned = layout.bytes_for(capacities)
    Need(cache=on_device, pinned=pinned).check(layout.device)
