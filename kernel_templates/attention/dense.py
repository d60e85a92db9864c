"""Dense causal attention, with no bias.

The core's kernel takes any batch, and cuDNN takes the start of a long sequence.
"""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from nosa_tune.kernel_templates.attention.core import STARTING_POINTS, TileConfig, attend_core
from nosa_tune.kernel_templates.attention.reference import Partials, attend
from nosa_tune.kernel_templates.attention.softmax import new_tally
from nosa_tune.kernel_templates.attention.sparse import CoreLists, attention_cost
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.view import LOG2_E, KVView, logit_scale
from nosa_tune.kernel_templates.examples import ATTENTION_SHAPE, attention_inputs
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.workload import Workload


def cudnn_attention(q: Tensor, kv: KVView, first_entry: int, scale: float) -> Tensor:
    """Attends for the first `len(q)` tokens of one sequence. Each new length builds a kernel."""
    k = kv.read(kv.k, first_entry, len(q))
    v = kv.read(kv.v, first_entry, len(q))
    # Each becomes [1, heads, tokens, head_dim].
    q, k, v = (tensor.contiguous().transpose(0, 1)[None] for tensor in (q, k, v))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        out = F.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scale / LOG2_E, enable_gqa=True
        )
    return out[0].transpose(0, 1)


class Dense(Template):
    """Writes `out`, and adds the tiles that are computed twice to `tally`."""

    name = "dense"
    config = TileConfig
    depends_on = (*ATTENTION_SHAPE, "tokens", "keys")

    def launch(
        self,
        config: TileConfig,
        q: Tensor,
        kv: KVView,
        batch: Batch,
        scale: float,
        out: Tensor,
        tally: Tensor,
    ) -> None:
        attend_core(
            config, q, kv, batch, scale, out, tally, core=CoreLists(), tail=Partials.empty(0, q)
        )

    def reference(
        self, q: Tensor, kv: KVView, batch: Batch, scale: float, out: Tensor, tally: Tensor
    ) -> None:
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
