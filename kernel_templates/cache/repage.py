"""One sequence's keys and values, copied out of a cache that has pages of another size or type."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nosa_tune.kernel_templates.cache.address import BLOCK, Strided, locate, strided
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, KVView, blocks_for
from nosa_tune.kernel_templates.examples import randn
from nosa_tune.kernel_templates.template import Arguments, Config, Cost, Template
from nosa_tune.kernel_templates.workload import Workload

EXAMPLE_PAGE_TOKENS = 16  # as in vLLM


class ForeignCache(NamedTuple):
    """One layer's cache, as vLLM keeps it."""

    pages: Tensor  # [pages, kv_heads, tokens, 2 * head_dim]: each token's key and then its value
    key_scale: Tensor | None = None  # for pages in FP8: [kv_heads] float32, with any stride
    value_scale: Tensor | None = None


@dataclass(frozen=True)
class RepageConfig(Config):
    tokens: Literal[16, 32, 64] = 32
    warps: Literal[2, 4, 8] = 4


@triton.jit(do_not_specialize=["page_table", "length", "key_scale_stride", "value_scale_stride"])
def _repage(
    pages: tl.tensor,
    page_table: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    k: Strided,
    v: Strided,
    length: int,
    page_tokens: int,
    page_stride: int,
    head_stride: int,
    token_stride: int,
    key_scale_stride: int,
    value_scale_stride: int,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """One program: TOKENS tokens of one KV head. Those past the sequence's end repeat its last."""
    head = tl.program_id(0) % KV_HEADS
    position = tl.program_id(0) // KV_HEADS * TOKENS + tl.arange(0, TOKENS)
    channel = tl.arange(0, DIM)[None, :]

    read_at = tl.minimum(position, length - 1)
    page = tl.load(page_table + read_at // page_tokens).to(tl.int64)
    token = (
        pages
        + page * page_stride
        + head.to(tl.int64) * head_stride
        + read_at % page_tokens * token_stride
    )
    keys = tl.load(token[:, None] + channel)
    values = tl.load(token[:, None] + DIM + channel)
    if key_scale is not None:
        keys = keys.to(tl.float32) * tl.load(key_scale + head * key_scale_stride)
        values = values.to(tl.float32) * tl.load(value_scale + head * value_scale_stride)
    tl.store(locate(k, position // BLOCK, head, position % BLOCK)[:, None] + channel, keys)
    tl.store(locate(v, position // BLOCK, head, position % BLOCK)[:, None] + channel, values)


class Repage(Template):
    """Copies the `length` tokens whose pages `page_table` lists into `target`'s first blocks."""

    name = "repage"
    config = RepageConfig
    depends_on = ("kv_heads", "head_dim", "keys")

    def launch(
        self,
        config: RepageConfig,
        cache: ForeignCache,
        page_table: Tensor,
        length: int,
        target: KVView,
    ) -> None:
        pages, key_scale, value_scale = cache
        tiles = blocks_for(length) * BLOCK_TOKENS // config.tokens
        _repage[(tiles * target.heads,)](
            pages=pages,
            page_table=page_table,
            key_scale=key_scale,
            value_scale=value_scale,
            k=strided(target.k),
            v=strided(target.v),
            length=length,
            page_tokens=pages.shape[2],
            page_stride=pages.stride(0),
            head_stride=pages.stride(1),
            token_stride=pages.stride(2),
            key_scale_stride=0 if key_scale is None else key_scale.stride(0),
            value_scale_stride=0 if value_scale is None else value_scale.stride(0),
            KV_HEADS=target.heads,
            DIM=target.head_dim,
            TOKENS=config.tokens,
            num_warps=config.warps,
            enable_fp_fusion=True,
        )

    def reference(
        self, cache: ForeignCache, page_table: Tensor, length: int, target: KVView
    ) -> None:
        blocks = blocks_for(length)
        page_tokens = cache.pages.shape[2]
        position = torch.arange(blocks * BLOCK_TOKENS, device=page_table.device).clamp(
            max=length - 1
        )
        tokens = cache.pages[page_table[position // page_tokens], :, position % page_tokens].float()
        keys, values = tokens.unflatten(0, (blocks, BLOCK_TOKENS)).transpose(1, 2).chunk(2, 3)
        if cache.key_scale is not None and cache.value_scale is not None:
            keys = keys * cache.key_scale[:, None, None]
            values = values * cache.value_scale[:, None, None]
        target.k[:blocks] = keys
        target.v[:blocks] = values

    def example(self, workload: Workload, device: torch.device) -> Arguments:
        count = triton.cdiv(workload.keys, EXAMPLE_PAGE_TOKENS)
        by_token = randn(
            workload, device, count, EXAMPLE_PAGE_TOKENS, workload.kv_heads, 2 * workload.head_dim
        )
        page_table = torch.arange(count, dtype=torch.int32, device=device).flip(0)
        return (
            ForeignCache(by_token.transpose(1, 2)),
            page_table,
            workload.keys,
            new_target(workload, device),
        )

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        return [arguments[-1].k, arguments[-1].v]

    def cost(self, workload: Workload) -> Cost:
        elements = 2 * workload.keys * workload.kv_heads * workload.head_dim
        return Cost(flops=elements, bytes=2 * elements * workload.dtype.itemsize)


def new_target(workload: Workload, device: torch.device) -> KVView:
    """Room for one sequence of `workload.keys` tokens, whose blocks are in order."""
    blocks = blocks_for(workload.keys)
    shape = blocks, workload.kv_heads, 2, BLOCK_TOKENS, workload.head_dim
    k, v = torch.empty(shape, dtype=workload.dtype, device=device).unbind(2)
    return KVView.around(k, v, torch.arange(blocks, dtype=torch.int32, device=device))
