"""Sparse attention that takes each tile's tails as a union or block by block, as is cheaper.

The GPU chooses, tile by tile. A pick in the tail costs a partial result in memory, and a block in a
union costs a pass of the whole tile. So the union wins while it has at most a few times one token's
picks, as in trained models. Either way the result is exact.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from nosa_tune.kernel_templates.attention.block_tail import BlockTailConfig, attend_by_block
from nosa_tune.kernel_templates.attention.core import GLUON, TileConfig, attend_core
from nosa_tune.kernel_templates.attention.per_token import PerToken
from nosa_tune.kernel_templates.attention.reference import Partials
from nosa_tune.kernel_templates.attention.softmax import new_tally
from nosa_tune.kernel_templates.attention.sparse import CoreLists, SparseAttention, attention_cost
from nosa_tune.kernel_templates.attention.union import unite
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.view import KVView, logit_scale
from nosa_tune.kernel_templates.examples import attention_inputs
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.selection.picks import Picks, Selection, random_scores
from nosa_tune.kernel_templates.template import Arguments, Config, Cost
from nosa_tune.kernel_templates.workload import Workload
from nosa_tune.utils.gpu import Gpu


@dataclass(frozen=True)
class MixedConfig(Config):
    kernel: Literal["triton", "gluon"] = "triton"
    # The largest union, in percent of one token's tail.
    threshold: Literal[150, 200, 250, 300, 350, 400] = 250
    shifted: bool = True
    stages: Literal[2, 3, 4, 5, 6] = 2  # the core's
    segment: Literal[1024, 2048, 4096] = 2048  # the tail's

    def core(self) -> TileConfig:
        if self.kernel == "gluon":
            return GLUON.but(stages=self.stages, shifted=self.shifted)
        return TileConfig(shifted=self.shifted, stages=self.stages)

    def tail(self) -> BlockTailConfig:
        return BlockTailConfig(
            kernel=self.kernel, segment=self.segment, stages=1 if self.kernel == "gluon" else 3
        )

    def flaw(self, workload: Workload, gpu: Gpu) -> str | None:
        if self.kernel == "gluon" and workload.group < 3:
            return "the Gluon kernel's tiles have more tokens than a mask has bits"
        return self.core().flaw(workload, gpu) or self.tail().flaw(workload, gpu)


class Mixed(SparseAttention):
    """Writes the finished `out`, and adds the tiles that took each way to `tally`."""

    name = "mixed"
    config = MixedConfig

    def launch(
        self,
        config: MixedConfig,
        q: Tensor,
        kv: KVView,
        batch: Batch,
        picks: Picks,
        budget: Budget,
        scale: float,
        out: Tensor,
        tally: Tensor,
    ) -> None:
        unions = None
        tail = Partials.empty(0, q)
        if picks.tail.shape[2]:
            unions, rest = unite(
                tail=picks.tail,
                batch=batch,
                group=q.shape[1] // kv.heads,
                total=budget.total,
                percent=config.threshold,
                tally=tally,
            )
            tail = attend_by_block(
                config=config.tail(), q=q, kv=kv, batch=batch, tail=rest, scale=scale
            )
        attend_core(
            config=config.core(),
            q=q,
            kv=kv,
            batch=batch,
            scale=scale,
            out=out,
            tally=tally,
            core=CoreLists.within(picks, budget),
            tail=tail,
            unions=unions,
        )

    def reference(
        self,
        q: Tensor,
        kv: KVView,
        batch: Batch,
        picks: Picks,
        budget: Budget,
        scale: float,
        out: Tensor,
        tally: Tensor,
    ) -> None:
        PerToken().reference(q, kv, batch, picks, budget, scale, out)

    def starting_points(self) -> list[Config]:
        gluon = MixedConfig(kernel="gluon", threshold=300, shifted=False, stages=5)
        return [
            MixedConfig(),
            gluon,
            gluon.but(threshold=250),
            gluon.but(threshold=350),
            gluon.but(segment=4096),
        ]

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        """Its query blocks range from full agreement to none, so both ways are timed."""
        q, kv, batch = attention_inputs(workload, device)
        scores = random_scores(kv.heads, batch, workload.budget)
        if scores is not None:
            common = torch.rand(len(batch.query_table), *scores.shape[1:], device=device)[
                batch.query_blocks
            ]
            noise = 2.0 ** (batch.query_blocks[:, None, None] * 7 % 16 * 0.625 - 7)
            scores = common + scores * noise
        picks = Selection().reference(scores, kv.block_importance(), batch, workload.budget)
        scale = logit_scale(workload.head_dim)
        return q, kv, batch, picks, workload.budget, scale, torch.empty_like(q), new_tally(device)

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        return [arguments[-2]]

    def cost(self, workload: Workload) -> Cost:
        return attention_cost(workload, workload.budget.total)
