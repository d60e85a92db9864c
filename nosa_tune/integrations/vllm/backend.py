"""The attention back end with our own pages, as vLLM's layers call it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionType,
    subclass_attention_backend_with_overrides,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from nosa_tune.attention.backend import Context, aligned
from nosa_tune.attention.sparse import SCRATCH_BYTES
from nosa_tune.integrations.vllm import NAME
from nosa_tune.integrations.vllm.metadata import Builder, Metadata, Phase
from nosa_tune.integrations.vllm.options import refusal
from nosa_tune.integrations.vllm.pages import values_per_token, view_of
from nosa_tune.integrations.vllm.settings import Settings
from nosa_tune.kernel_templates.cache.rope_cis import Heads, HeadWeights, RopeCis
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, HEAD_DIMS, KVView, logit_scale
from nosa_tune.kernel_templates.decode.append import Append


class NosaTuneImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: Any = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **others: Any,
    ) -> None:
        config = get_current_vllm_config()
        self.settings = Settings.of(config)
        if sliding_window is not None and sliding_window >= self.settings.longest:
            sliding_window = None  # it never slides
        is_quantised = kv_cache_dtype not in NosaTuneBackend.supported_kv_cache_dtypes
        asked_for = {
            "ALiBi": alibi_slopes,
            "a sliding window": sliding_window,
            "a soft cap": logits_soft_cap,
            "layers that share a cache": kv_sharing_target_layer_name,
            **others,
            "a quantised cache": kv_cache_dtype if is_quantised else None,
        }
        for feature, value in asked_for.items():
            if value is not None:
                raise refusal(feature)
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = scale
        self.kv_cache_dtype = kv_cache_dtype
        # NOSA's layers give their own. It is a function, since some loaders replace a module's
        # parameters.
        self.head_weights: Callable[[], HeadWeights] = HeadWeights
        self._summary = self.settings.summary
        self._viewed: tuple[object, KVView] | None = None

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """Writes the batch's keys and values to the cache, and attends.

        All tokens are written before any attends, since one request may share blocks that another
        fills now.
        """
        # vLLM is finding out how much memory it must leave beside the cache.
        if attn_metadata is None:
            table_bytes = self.settings.most_entries * self.settings.bytes_per_entry
            query.new_empty(SCRATCH_BYTES + table_bytes + 2 * query.nbytes, dtype=torch.uint8)
            return output.zero_()
        backend = attn_metadata.backend
        decode = attn_metadata.decode
        weights = self.head_weights()
        delta = weights.delta
        scale = logit_scale(self.head_size, self.scale)
        is_split = delta is not None and delta.shape[1] > self.num_kv_heads * self.head_size
        all_v = tensor_model_parallel_all_gather(value.contiguous(), 1) if is_split else value

        def write(launch: Callable[..., Any], phase: Phase) -> tuple[Context, Tensor]:
            kv = self._view(kv_cache, phase.block_table)
            q = query[phase.rows]
            no_heads = q[:, :0]
            heads = Heads(
                q=no_heads if phase.rotation is None else q,
                k=key[phase.rows],
                v=value[phase.rows],
                forecasts=no_heads,
                all_v=all_v[phase.rows],
            )
            rotated, _ = launch(heads, phase.rotation, weights, kv, phase.tokens)
            context = Context(phase.kernels, kv, scale, attn_metadata.tally)
            return context, rotated if rotated.numel() else aligned(q)

        written = [write(prefill.kernels[RopeCis], prefill) for prefill in attn_metadata.prefills]
        if decode:
            step_context, step_q = write(decode.kernels[Append], decode)
        for prefill, (context, _) in zip(attn_metadata.prefills, written, strict=True):
            backend.summarise(context, prefill.tokens)
        for prefill, (context, q) in zip(attn_metadata.prefills, written, strict=True):
            out = output[prefill.rows]
            result = backend.prefill(context, q, prefill.tokens, out)
            if result is not out:
                out.copy_(result)
        if decode:
            backend.step(step_context, step_q, decode.tokens, output[decode.rows])
        return output

    def _view(self, kv_cache: Tensor, block_table: Tensor) -> KVView:
        """Cutting the cache into its parts takes longer than a launch, so that is done once."""
        if self._viewed is None or self._viewed[0] is not kv_cache:
            self._viewed = kv_cache, view_of(kv_cache, self.head_size, block_table, self._summary)
        return replace(self._viewed[1], block_table=block_table)


class NosaTuneBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[NosaTuneImpl]:
        return NosaTuneImpl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [BLOCK_TOKENS]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(HEAD_DIMS)

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8

    @classmethod
    def supports_sliding_window(cls) -> bool:
        """A layer refuses one that is shorter than the longest sequence."""
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return KVCacheLayout.LBHNC, KVCacheLayout.BLHNC

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        return _with_our_pages(spec, None)


def make_room_for_summaries(layer: Any) -> None:
    """Enlarges the layer's pages for what a user's rule keeps of each block.

    vLLM asks for a page's size without saying which method it is for.
    """
    summary = layer.impl.settings.summary
    if summary is not None:
        overrides = {"customize_spec": staticmethod(partial(_with_our_pages, summary=summary))}
        layer.attn_backend = subclass_attention_backend_with_overrides(
            "Rule", NosaTuneBackend, overrides
        )


def _with_our_pages(spec: AttentionSpec, summary: Tensor | None) -> AttentionSpec:
    return replace(
        spec, state_content_bytes=values_per_token(spec.head_size, summary) * spec.dtype.itemsize
    )
