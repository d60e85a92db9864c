"""Dense causal attention, with no bias: a Triton kernel for any batch, and cuDNN for the start of a long sequence."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from nosa_tune.kernel_templates.attention.reference import attend
from nosa_tune.kernel_templates.attention.softmax import Pages, attend_optimistically, count_redone, new_tally
from nosa_tune.kernel_templates.attention.sparse import attention_cost
from nosa_tune.kernel_templates.attention.tile_config import REDO, STARTING_POINTS, TileConfig
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.layout import LOG2_E, logit_scale
from nosa_tune.kernel_templates.cache.view import KVView
from nosa_tune.kernel_templates.examples import HEAD_SHAPE, attention_inputs
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.tiles import Tile, already_done, load_rows, locate_tile
from nosa_tune.kernel_templates.workload import Workload


@triton.jit
def _dense(
    q: tl.tensor, k: tl.tensor_descriptor, v: tl.tensor_descriptor, block_table: tl.tensor,
    out: tl.tensor, totals: tl.tensor, tally: tl.tensor, table: tl.tensor, scale: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr,
    SHIFTED: tl.constexpr, Q_IN_REGISTERS: tl.constexpr,
) -> None:  # fmt: skip
    """One program: a tile of queries against every key up to them."""
    _, own, first_entry, occupied, rows, positions, real = locate_tile(table, KV_HEADS, GROUP, TOKENS, HEADS)
    if not occupied or already_done(totals, rows):
        return
    if totals is not None:
        count_redone(tally, real)
    queries, pages = (
        load_rows(q, rows, DIM, Q_IN_REGISTERS),
        Pages(k, v, None, block_table + first_entry, tl.program_id(1)),
    )
    _top, total, acc = attend_optimistically(
        queries, positions, pages, own, None, own, None, None, scale, tally, real, SHIFTED
    )
    tl.store(out + rows[:, None] * DIM + tl.arange(0, DIM)[None, :], acc / total[:, None], real[:, None])


def cudnn_attention(q: Tensor, kv: KVView, first_entry: int, scale: float) -> Tensor:
    """Attention for the first `len(q)` tokens of one sequence. cuDNN builds a kernel for each new length."""
    k, v = (kv.read(part, first_entry, len(q)) for part in (kv.k, kv.v))
    q, k, v = (x.contiguous().transpose(0, 1)[None] for x in (q, k, v))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale / LOG2_E, enable_gqa=True)
    return out[0].transpose(0, 1)


class Dense(Template):
    """Writes `out`, and adds the tiles that are computed twice to `tally`."""

    name = "dense"
    config = TileConfig
    depends_on = (*HEAD_SHAPE, "tokens", "keys")

    def launch(
        self, config: TileConfig, q: Tensor, kv: KVView, batch: Batch, scale: float, out: Tensor, tally: Tensor
    ) -> None:
        totals = None
        if config.kernel == "gluon":
            from nosa_tune.kernel_templates.attention.hopper_core import attend_unshifted

            totals, config = attend_unshifted(config.stages, q, kv, batch, scale, out), REDO
        group = q.shape[1] // kv.heads
        tile = Tile.of(config.rows, group)
        _dense[(len(batch.table) * tile.per_block, kv.heads)](
            q, *kv.page_tiles(), kv.block_table, out, totals, tally, batch.table, scale,
            kv.heads, group, kv.head_dim, *tile, config.shifted, config.q_in_registers,
            num_warps=config.warps, num_stages=config.stages, enable_fp_fusion=True,
        )  # fmt: skip

    def reference(self, q: Tensor, kv: KVView, batch: Batch, scale: float, out: Tensor, tally: Tensor) -> None:
        out.copy_(attend(q, kv, batch, scale, None).out[0])

    def starting_points(self) -> list[Config]:
        return STARTING_POINTS

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        q, kv, batch = attention_inputs(workload, device)
        return q, kv, batch, logit_scale(workload.head_dim), torch.empty_like(q), new_tally(device)

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        return [arguments[-2]]

    def cost(self, workload: Workload) -> Cost:
        return attention_cost(workload, None)
