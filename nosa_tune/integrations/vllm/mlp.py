"""Llama's MLP with our tuned `gate_up`, which spares SwiGLU a trip through memory.

It reads vLLM's weight as it lies, so loading and replacing weights need nothing of ours.
"""

from functools import cache

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.models.llama import LlamaMLP
from vllm.utils.torch_utils import direct_register_custom_op

from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.kernel_templates.linear.gate_up import GateUp, GateUpConfig
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kernel_templates.template import Config, template_of
from nosa_tune.kernel_templates.workload import SAMPLE_TOKENS, Workload
from nosa_tune.utils.gpu import Gpu

LEAST_TOKENS = 1024  # Fewer leave too few tiles for the GPU, and go to cuBLAS.


@cache
def _tuned_config(
    mlp: int, hidden: int, dtype: torch.dtype, device: torch.device, db: str | None
) -> Config:
    """Returns the one config for all long batches. vLLM's warm-up therefore compiles it."""
    workload = Workload(
        hidden=hidden,
        mlp=mlp,
        dtype=dtype,
        batch=1,
        queries=SAMPLE_TOKENS,
        keys=SAMPLE_TOKENS,
        # The template depends on none of these.
        q_heads=1,
        kv_heads=1,
        head_dim=128,
        budget=Budget.RELEASE,
    )
    return Dispatcher.open(Gpu.of(device), db).choose(template_of(GateUp), workload).config


def _gate_up(x: Tensor, weight: Tensor, db: str | None) -> Tensor:
    """Returns SwiGLU of `x @ weight.T`, by the config that suits so many tokens.

    It is a PyTorch operator, since a compiled graph would otherwise make that choice only once.
    """
    stacked = weight.unflatten(0, (2, -1))
    _, mlp, hidden = stacked.shape
    config: Config = GateUpConfig()
    if len(x) >= LEAST_TOKENS:
        config = _tuned_config(mlp, hidden, x.dtype, x.device, db)
    return template_of(GateUp).launch(config, x.contiguous(), stacked)


def _empty_result(x: Tensor, weight: Tensor, db: str | None) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0] // 2)


direct_register_custom_op("nosa_tune_gate_up", _gate_up, fake_impl=_empty_result)


class TunedMlp(LlamaMLP):
    """Replaces one of vLLM's MLPs, and keeps that one's projections under the same names."""

    def __init__(self, theirs: LlamaMLP, db: str | None) -> None:
        nn.Module.__init__(self)
        self.gate_up_proj = theirs.gate_up_proj
        self.down_proj = theirs.down_proj
        self.act_fn = theirs.act_fn
        self._db = db

    def forward(self, x: Tensor) -> Tensor:
        if not self._is_a_plain_product():
            return super().forward(x)
        activated = torch.ops.vllm.nosa_tune_gate_up(x, self.gate_up_proj.weight, self._db)
        out, _ = self.down_proj(activated)
        return out

    def _is_a_plain_product(self) -> bool:
        """Whether the first projection is just the product that our kernel computes.

        It is asked at each call, since LoRA replaces the projection after the model is built.
        """
        projection = self.gate_up_proj
        return (
            type(projection) is MergedColumnParallelLinear
            and type(projection.quant_method) is UnquantizedLinearMethod
            and projection.bias is None
            and not getattr(projection, "use_skinny_gemm", False)  # vLLM has a kernel for decode
        )
