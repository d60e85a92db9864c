"""Attention with no bias, over a query block's own block and a list of any length."""

from dataclasses import replace

import torch
from torch import Tensor

from nosa_tune.kernel_templates.attention.core import STARTING_POINTS, TileConfig, attend_core
from nosa_tune.kernel_templates.attention.reference import Partials, attend, block_mask
from nosa_tune.kernel_templates.attention.softmax import new_tally
from nosa_tune.kernel_templates.attention.sparse import CoreLists, attention_cost
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, KVView, logit_scale
from nosa_tune.kernel_templates.examples import ATTENTION_SHAPE, attention_inputs
from nosa_tune.kernel_templates.selection.threshold import FLOOR, Keep, blocks_in
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.workload import Workload


class ListedCore(Template):
    """Takes `Keep`'s lists and writes `out`. Tiles that are computed twice are added to `tally`."""

    name = "listed_core"
    config = TileConfig
    depends_on = (*ATTENTION_SHAPE, "tokens", "keys")

    def launch(
        self,
        config: TileConfig,
        q: Tensor,
        kv: KVView,
        batch: Batch,
        kept: Tensor,
        scale: float,
        out: Tensor,
        tally: Tensor,
    ) -> None:
        attend_core(
            config,
            q,
            kv,
            batch,
            scale,
            out,
            tally,
            core=CoreLists.counted(kept),
            tail=Partials.empty(0, q),
        )

    def reference(
        self,
        q: Tensor,
        kv: KVView,
        batch: Batch,
        kept: Tensor,
        scale: float,
        out: Tensor,
        tally: Tensor,
    ) -> None:
        block = torch.arange(batch.blocks, device=q.device)
        own_block = block == batch.positions[:, None, None] // BLOCK_TOKENS
        mask = block_mask(blocks_in(kept), batch)[batch.query_blocks] | own_block
        unbiased = replace(kv, bias=torch.zeros_like(kv.bias))
        out.copy_(attend(q, unbiased, batch, scale, mask).out[0])

    def starting_points(self) -> list[Config]:
        return STARTING_POINTS

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q, kv, batch = attention_inputs(workload, device)
        kept = Keep().reference(*Keep().example(workload, device))
        return (
            q,
            kv,
            batch,
            kept,
            logit_scale(workload.head_dim),
            torch.empty_like(q),
            new_tally(device),
        )

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        return [arguments[-2]]

    def cost(self, workload: Workload) -> Cost:
        dense = attention_cost(workload, None)
        floor = attention_cost(workload, FLOOR.blocks + 1)
        return dense._replace(flops=max(floor.flops, dense.flops / 6))
