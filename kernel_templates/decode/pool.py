"""Giving the selected blocks slots in the pool, and fetching those that it lacks.

They take the place of the least recently used blocks.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.cache.address import BLOCK
from nosa_tune.kernel_templates.cache.batch import upload
from nosa_tune.kernel_templates.cache.pinned import host_empty
from nosa_tune.kernel_templates.cache.transfer import move_pages, page_and_chunk
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS
from nosa_tune.kernel_templates.decode.examples import StepTemplate, typical_step
from nosa_tune.kernel_templates.decode.selection import largest, random_list
from nosa_tune.kernel_templates.decode.step import RECENT, RECENT_BLOCKS, Listed, Pool, Step
from nosa_tune.kernel_templates.examples import page_bytes, random_pages
from nosa_tune.kernel_templates.overlap import await_previous, can_overlap
from nosa_tune.kernel_templates.template import Arguments, Config, Cost
from nosa_tune.kernel_templates.workload import Workload


class Admission(NamedTuple):
    slots: Tensor  # [batch, kv_heads, n] int32: of each listed block, or -1
    # [batch * kv_heads * n, 2] int64: each missing page's number on the host and in the pool
    route: Tensor
    misses: Tensor  # [1] int32: the rows of `route` that are in use


@dataclass(frozen=True)
class AdmitConfig(Config):
    warps: Literal[1, 2, 4] = 1


@triton.jit(do_not_specialize=["length", "pool_slots", "blocks"])
def _admit(
    listed: tl.tensor,
    physical_blocks: tl.tensor,
    held: tl.tensor,
    last_used: tl.tensor,
    slot_of: tl.tensor,
    fetched: tl.tensor,
    slots: tl.tensor,
    route: tl.tensor,
    count: tl.tensor,
    positions: tl.tensor,
    length: int,
    pool_slots: int,
    blocks: int,
    KV_HEADS: tl.constexpr,
    LENGTH: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """One program: one sequence and KV head.

    The nth missing block takes the nth of the slots that are given up.
    """
    await_previous()
    program = tl.program_id(0)
    nth = tl.arange(0, LENGTH)
    slot = tl.arange(0, SLOTS)
    held = held + program * pool_slots
    last_used = last_used + program * pool_slots
    slot_of = slot_of + program * blocks
    block = tl.load(listed + program * length + nth, nth < length, -1)
    pooled = (block >= 0) & (block <= tl.load(positions + program // KV_HEADS) // BLOCK - RECENT)
    page = tl.load(physical_blocks + program * length + nth, pooled, 0).to(tl.int64) * KV_HEADS
    page += program % KV_HEADS

    # Mark the blocks that the pool holds as used.
    place = tl.load(slot_of + block, pooled, -1)
    now = tl.max(tl.load(last_used + slot, slot < pool_slots, 0)) + 1
    tl.debug_barrier()
    tl.store(last_used + place, now, place >= 0)
    tl.debug_barrier()

    # Give up the oldest slots, one for each missing block.
    missing = pooled & (place < 0)
    misses = tl.sum(missing.to(tl.int32))
    ordinary = (slot >= RECENT) & (slot < pool_slots)
    given_up = largest(-tl.load(last_used + slot, ordinary, 0), ordinary, misses)
    route += 2 * tl.atomic_add(count, misses, sem="relaxed")
    tl.store(
        route + 2 * tl.cumsum(given_up.to(tl.int32)) - 1, program * pool_slots + slot, given_up
    )
    evicted = tl.load(held + slot, given_up, -1)
    tl.store(slot_of + evicted, -1, evicted >= 0)
    tl.debug_barrier()

    # Put the missing blocks into those slots.
    entry = route + 2 * (tl.cumsum(missing.to(tl.int32)) - 1)
    tl.store(entry, page, missing)
    place = tl.where(
        missing, tl.load(entry + 1, missing, 0).to(tl.int32) - program * pool_slots, place
    )
    tl.store(held + place, block, missing)
    tl.store(last_used + place, now, missing)
    tl.store(slot_of + block, place, missing)
    tl.store(
        slots + program * length + nth,
        tl.where(pooled | (block < 0), place, block % RECENT),
        nth < length,
    )
    tl.atomic_add(fetched + program, misses, sem="relaxed")


def _new_admission(listed: Tensor) -> Admission:
    return Admission(
        slots=torch.empty_like(listed),
        route=listed.new_empty(listed.numel(), 2, dtype=torch.int64),
        misses=listed.new_zeros(1),
    )


class Admit(StepTemplate):
    """Updates the pool's tables for the listed blocks, and says which pages to fetch.

    The listed blocks must fit the pool.
    """

    name = "admit"
    config = AdmitConfig
    depends_on = ("kv_heads", "budget", "batch")

    def launch(self, config: AdmitConfig, listed: Listed, pool: Pool, step: Step) -> Admission:
        (batch, heads, length) = listed.blocks.shape
        admission = _new_admission(listed.blocks)
        _admit[(batch * heads,)](
            listed=listed.blocks,
            physical_blocks=listed.physical_blocks,
            held=pool.held,
            last_used=pool.last_used,
            slot_of=pool.slot_of,
            fetched=pool.fetched,
            slots=admission.slots,
            route=admission.route,
            count=admission.misses,
            positions=step.positions,
            length=length,
            pool_slots=pool.slots,
            blocks=step.blocks,
            KV_HEADS=heads,
            LENGTH=triton.next_power_of_2(length),
            SLOTS=triton.next_power_of_2(pool.slots),
            num_warps=config.warps,
            launch_pdl=can_overlap(),
            enable_fp_fusion=True,
        )
        return admission

    def reference(self, listed: Listed, pool: Pool, step: Step) -> Admission:
        heads = pool.held.shape[1]
        (slots, route, count) = _new_admission(listed.blocks)
        for index, (_, position) in enumerate(step):
            for head, blocks in enumerate(listed.blocks[index].long()):
                held, last_used, slot_of, fetched = (table[index, head] for table in pool.tables)
                pooled = (blocks >= 0) & (blocks <= position // BLOCK_TOKENS - RECENT_BLOCKS)
                wanted = blocks[pooled]
                now = last_used.max() + 1
                missing = wanted[slot_of[wanted] < 0]
                hit_slots = slot_of[wanted[slot_of[wanted] >= 0]]
                last_used[hit_slots] = now

                oldest = last_used[RECENT_BLOCKS:].argsort(stable=True)[: len(missing)]
                given_up = oldest.sort().values + RECENT_BLOCKS
                evicted = held[given_up]
                slot_of[evicted[evicted >= 0]] = -1
                held[given_up] = missing.int()
                last_used[given_up] = now
                slot_of[missing] = given_up.int()
                slots[index, head] = torch.where(
                    pooled, slot_of[blocks], blocks.fmod(RECENT_BLOCKS)
                )
                physical_blocks = listed.physical_blocks[index, head][
                    torch.isin(blocks, missing)
                ].long()
                host_pages = physical_blocks * heads + head
                pool_pages = (index * heads + head) * pool.slots + given_up
                route[int(count) :][: len(missing)] = torch.stack([host_pages, pool_pages], 1)
                count += len(missing)
                fetched += len(missing)
        return Admission(slots, route, count)

    def comparable(self, result: Admission) -> list[Tensor]:
        route = result.route[: int(result.misses)]
        # The programs claim their rows in any order.
        return [result.slots, route[route[:, 0].argsort()]]

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        kv, step = typical_step(
            replace(workload, keys=4 * BLOCK_TOKENS * workload.budget.total), device
        )
        arguments = (
            random_list(workload, kv, step),
            Pool.empty(kv, step, workload.budget.total),
            step,
        )
        self.restore(arguments)
        return arguments

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        return list(arguments[1].tables)

    def restore(self, arguments: Arguments) -> None:
        """Fills the pool with every third block, of various ages."""
        pool: Pool = arguments[1]
        slot = torch.arange(RECENT_BLOCKS, pool.slots, dtype=torch.int32, device=pool.held.device)
        for table, blank in zip(pool.tables, (-1, 0, -1, 0), strict=True):
            table.fill_(blank)
        pool.held[..., RECENT_BLOCKS:] = 3 * (slot - 2)
        pool.last_used[..., RECENT_BLOCKS:] = 1 + slot * 7 % 5
        pool.slot_of[..., 3 * (slot - 2)] = slot

    def cost(self, workload: Workload) -> Cost:
        entries = workload.batch * workload.kv_heads * workload.budget.total
        return Cost(flops=entries, bytes=4 * 4 * entries)


@dataclass(frozen=True)
class FetchConfig(Config):
    programs: Literal[8, 16, 32, 64, 128] = 32
    chunk_kib: Literal[4, 8, 16] = 16
    warps: Literal[4, 8] = 8


class FetchPages(StepTemplate):
    """Runs `GatherPages`' kernel on a route that `Admit` wrote. Only the GPU knows its `count`."""

    name = "fetch_pages"
    config = FetchConfig
    depends_on = ("kv_heads", "head_dim", "attention_bits", "budget", "batch")
    crosses_pcie = True

    def launch(
        self, config: FetchConfig, source: Tensor, target: Tensor, route: Tensor, count: Tensor
    ) -> None:
        page_size, chunk = page_and_chunk(source, config.chunk_kib)
        move_pages[(config.programs,)](
            source=source,
            target=target,
            route=route,
            count=count,
            PAGE_SIZE=page_size,
            CHUNK=chunk,
            num_warps=config.warps,
            enable_fp_fusion=True,
        )

    def reference(self, source: Tensor, target: Tensor, route: Tensor, count: Tensor) -> None:
        sources, targets = route[: int(count)].unbind(1)
        target[targets] = source[sources.cpu()].to(target.device)

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        pages = 2 * _misses(workload)
        target = random_pages(workload, device, pages)
        source = host_empty(tuple(target.shape), workload.dtype, device).copy_(target)
        route = np.stack([np.random.default_rng(seed).permutation(pages) for seed in (0, 1)], 1)
        return (
            source,
            target,
            upload(route, device),
            upload(np.array([pages // 2], np.int32), device),
        )

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        return [arguments[1]]

    def cost(self, workload: Workload) -> Cost:
        return Cost(flops=0, bytes=_misses(workload) * page_bytes(workload))


def _misses(workload: Workload) -> int:
    """Counts the misses of a bad step, in which every pick by query score is one."""
    return workload.batch * workload.kv_heads * max(workload.budget.tail, 1)
