"""vLLM's own builder and attention, with our long chunks taken out of their batches.

A batch with no such chunk passes through both, with at most a limit on its splits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata, subclass_attention_backend

from nosa_tune.integrations.vllm.front.division import joined, long_chunks, the_rest
from nosa_tune.integrations.vllm.front.layers import FP8_CACHES
from nosa_tune.integrations.vllm.front.reader import PagedChunk, Reader
from nosa_tune.integrations.vllm.front.splits import SPLIT_BYTES, SplitLimit
from nosa_tune.kernel_templates.cache.batch import Batch, Piece
from nosa_tune.kernel_templates.cache.repage import ForeignCache
from nosa_tune.kernel_templates.cache.view import logit_scale


class Division(NamedTuple):
    ours: list[tuple[slice, PagedChunk]]  # with the rows of each
    other_rows: list[slice]
    other_metadata: Any  # vLLM's, for those rows alone


def dividing_back_end(
    their_back_end: Any,
    reader: Reader,
    exempt: Callable[[], set[int]],
    split_limit: SplitLimit | None,
    prefix: str,
) -> Any:
    """Subclasses vLLM's back end, so that a batch with chunks of ours gets a `division`.

    The metadata itself still describes the whole batch, since KV connectors and some models read it
    too.
    """

    class DividingBuilder(their_back_end.get_builder_cls()):  # type: ignore[misc]
        def build(
            self,
            common_prefix_len: int,
            common_attn_metadata: CommonAttentionMetadata,
            *others: Any,
            **options: Any,
        ) -> Any:
            common = common_attn_metadata
            metadata = self._their_build(common_prefix_len, common, *others, **options)
            if common.max_query_len < reader.limits.least_queries:
                return metadata
            chunks = long_chunks(common, reader.limits, exempt())
            if not chunks:
                return metadata

            ours = []
            for chunk in chunks:
                batch = Batch((Piece(0, chunk.first_position, chunk.keys),), reader.device)
                ours.append(
                    (chunk.rows, PagedChunk(batch, common.block_table_tensor[chunk.request]))
                )
            other_rows, rest = the_rest(common, chunks)
            other_metadata = None
            if rest is not None:
                other_metadata = self._their_build(0, rest, *others, **options)
            metadata.division = Division(ours, other_rows, other_metadata)
            return metadata

        def _their_build(self, *arguments: Any, **options: Any) -> Any:
            metadata = super().build(*arguments, **options)
            if split_limit is not None:
                split_limit.apply(metadata)
            return metadata

    return subclass_attention_backend(prefix, their_back_end, DividingBuilder)


class DividingForward:
    """Takes the place of one layer's `impl.forward`.

    The batch's keys and values are in the cache already.
    """

    def __init__(self, impl: Any, reader: Reader) -> None:
        self._their_forward = impl.forward
        self.reader = reader

    def __call__(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        *others: Any,
        **options: Any,
    ) -> Tensor:
        division = getattr(attn_metadata, "division", None)
        if division is None:
            if attn_metadata is None and len(query) >= self.reader.limits.least_queries:
                # vLLM is finding out how much memory it must leave beside the cache.
                scratch_bytes = max(self.reader.scratch_bytes(), SPLIT_BYTES)
                query.new_empty(scratch_bytes // query.itemsize)
            return self._their_forward(
                layer, query, key, value, kv_cache, attn_metadata, output, *others, **options
            )

        cache = _as_foreign(layer, kv_cache)
        scale = logit_scale(layer.head_size, layer.impl.scale)  # a model may set that as it runs
        for rows, request in division.ours:
            self.reader.attend(
                _unquantised(layer, query[rows]), cache, request, scale, output[rows]
            )

        runs = division.other_rows
        if runs:
            q, k, v, out = (joined(tensor, runs) for tensor in (query, key, value, output))
            self._their_forward(
                layer, q, k, v, kv_cache, division.other_metadata, out, *others, **options
            )
            if len(runs) > 1:
                parts = out.split([run.stop - run.start for run in runs])
                for run, part in zip(runs, parts, strict=True):
                    output[run] = part
        return output


def _as_foreign(layer: Any, kv_cache: Tensor) -> ForeignCache:
    if layer.kv_cache_dtype not in FP8_CACHES:
        return ForeignCache(kv_cache)
    return ForeignCache(
        pages=kv_cache.view(FP8_CACHES[layer.kv_cache_dtype]),
        key_scale=_by_head(layer, layer._k_scale),  # noqa: SLF001
        value_scale=_by_head(layer, layer._v_scale),  # noqa: SLF001
    )


def _unquantised(layer: Any, q: Tensor) -> Tensor:
    """Returns the queries in 16 bits. With an FP8 cache, vLLM may have made them FP8 too."""
    if q.dtype == layer.dtype:
        return q
    by_group = q.to(layer.dtype).view(len(q), layer.num_kv_heads, -1)
    return by_group.mul_(_by_head(layer, layer._q_scale)[:, None]).view(q.shape)  # noqa: SLF001


def _by_head(layer: Any, scale: Tensor) -> Tensor:
    """Returns [kv_heads] scales, from one for each head or one for all."""
    return scale.view(-1).expand(layer.num_kv_heads)
