"""NOSA as a model of vLLM's.

It is vLLM's Llama, with the weights for cis, and with RoPE and SwiGLU left to our kernels.
"""

from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.model_executor.models.llama import LlamaAttention, LlamaDecoderLayer, LlamaForCausalLM
from vllm.model_executor.utils import set_weight_attrs
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionType

from nosa_tune.checkpoint.files import FORECAST_NAMES
from nosa_tune.integrations.vllm import NAME
from nosa_tune.integrations.vllm.backend import NosaTuneBackend
from nosa_tune.integrations.vllm.mlp import TunedMlp
from nosa_tune.integrations.vllm.options import PluginOptions, refusal
from nosa_tune.kernel_templates.cache.rope_cis import HeadWeights


def _by_kv_head(*sizes: int) -> nn.Parameter:
    parameter = nn.Parameter(torch.empty(sizes, dtype=torch.float32), requires_grad=False)
    set_weight_attrs(parameter, {"weight_loader": sharded_weight_loader(0)})
    return parameter


class NosaAttention(LlamaAttention):
    def __init__(self, **sizes: Any) -> None:
        super().__init__(**sizes, attn_backend=NosaTuneBackend)
        self.A = _by_kv_head(self.num_kv_heads)
        self.delta = nn.Module()
        self.delta.weight = _by_kv_head(self.num_kv_heads, self.total_num_kv_heads * self.head_dim)
        self.attn.impl.head_weights = self._head_weights

    def _head_weights(self) -> HeadWeights:
        return HeadWeights(cast(Tensor, self.delta.weight), self.A)

    def _init_rotary_emb(self, *arguments: Any, **keywords: Any) -> None:
        """Makes no tables.

        vLLM's have 16 bits, end at the trained length, and ignore NOSA's `attention_factor`.
        """

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        qkv, _ = self.qkv_proj(hidden_states)
        q, k, v = qkv.split([self.q_size, self.kv_size, self.kv_size], -1)
        out, _ = self.o_proj(self.attn(q, k, v))
        return out


class NosaDecoderLayer(LlamaDecoderLayer):
    def __init__(self, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config, prefix, attn_layer_type=NosaAttention)
        if current_platform.is_cuda():
            self.mlp: nn.Module = TunedMlp(self.mlp, PluginOptions.of(vllm_config).db)


def _validate_back_end(config: VllmConfig) -> None:
    """vLLM checks only a back end that it has selected itself, and NOSA's layers name theirs."""
    cache = config.cache_config
    reasons = NosaTuneBackend.validate_configuration(
        head_size=config.model_config.get_head_size(),
        dtype=config.model_config.dtype,
        kv_cache_dtype=cache.cache_dtype,
        block_size=cache.block_size if cache.user_specified_block_size else None,
        use_mla=False,
        has_sink=False,
        use_sparse=False,
        use_mm_prefix=False,
        use_per_head_quant_scales=False,
        # A CPU has none.
        device_capability=current_platform.get_device_capability() or DeviceCapability(8, 0),
        attn_type=AttentionType.DECODER,
        use_non_causal=config.attention_config.use_non_causal,
        use_batch_invariant=envs.VLLM_BATCH_INVARIANT,
        use_rswa=config.model_config.rswa_window is not None,
    )
    if reasons:
        raise refusal(f"NOSA with these settings: {'; '.join(reasons)}")


class NosaForCausalLM(LlamaForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        chosen = vllm_config.attention_config.backend
        if chosen is not None and chosen.name != NAME:
            raise refusal(f"NOSA with --attention-backend {chosen.name}, which has no cis")
        _validate_back_end(vllm_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix, layer_type=NosaDecoderLayer)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        def without_forecasts() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                if not name.endswith(FORECAST_NAMES):
                    yield name, tensor
                elif getattr(self.config, "sparse_config", None) is None:
                    self.config.sparse_config = {}  # SparDA's projections imply its budget

        return super().load_weights(without_forecasts())
