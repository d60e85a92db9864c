"""Dividing one of vLLM's batches into our long chunks and the rest. Nothing here waits for the GPU.

A *chunk* is the tokens of one request that are in the batch.
"""

from collections.abc import Collection
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata

from nosa_tune.kernel_templates.cache.batch import upload


class Limits(NamedTuple):
    """The chunks that we read faster than vLLM does."""

    least_queries: int  # fewer would not pay for gathering the keys
    least_keys: int  # with fewer, the floor keeps too large a share of the blocks
    least_pairs: int  # of a query and a key. Less work on the GPU would not hide our launches.
    most_keys: int  # that there is room to gather

    def admit(self, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        is_long = (
            (queries >= self.least_queries)
            & (keys >= self.least_keys)
            & (queries * keys >= self.least_pairs)
        )
        return is_long & (keys <= self.most_keys)


class Chunk(NamedTuple):
    request: int  # its place in the batch
    rows: slice  # of q
    keys: int  # its request's tokens, up to its own last

    @property
    def first_position(self) -> int:
        return self.keys - (self.rows.stop - self.rows.start)


def long_chunks(
    common: CommonAttentionMetadata, limits: Limits, exempt: Collection[int]
) -> list[Chunk]:
    """Returns the chunks that are ours. `exempt` requests stay with vLLM, however long."""
    if common.causal is not True or common.seq_lens_cpu_upper_bound is None:
        return []
    edges = _edges(common)
    # For a prefill, this upper bound is exact.
    keys = common.seq_lens_cpu_upper_bound[: common.num_reqs].numpy().astype(np.int64)
    chunks = []
    for request in np.flatnonzero(limits.admit(np.diff(edges), keys)).tolist():
        rows = slice(int(edges[request]), int(edges[request + 1]))
        chunk = Chunk(request, rows, int(keys[request]))
        if request not in exempt and not _sees_ahead(common, chunk):
            chunks.append(chunk)
    return chunks


def _sees_ahead(common: CommonAttentionMetadata, chunk: Chunk) -> bool:
    """Whether the chunk has part of an image. In some models, those tokens all see each other."""
    spans = (common.mm_req_doc_ranges or {}).get(chunk.request, ())
    return any(first < chunk.keys and last >= chunk.first_position for first, last in spans)


def the_rest(
    common: CommonAttentionMetadata, chunks: list[Chunk]
) -> tuple[list[slice], CommonAttentionMetadata | None]:
    """Returns the runs of rows that are left, and their requests as a batch in the same order."""
    edges = _edges(common)
    counts = np.diff(edges)
    is_left = counts > 0
    is_left[[chunk.request for chunk in chunks]] = False
    requests = np.flatnonzero(is_left)
    if not len(requests):
        return [], None

    request_runs = consecutive_runs(requests.tolist())
    row_runs = [slice(int(edges[run.start]), int(edges[run.stop])) for run in request_runs]
    new_edges = np.concatenate([[0], counts[requests].cumsum()]).astype(np.int32)
    lengths = joined(common.seq_lens_cpu_upper_bound, request_runs)
    spans = common.mm_req_doc_ranges
    if spans is not None:
        spans = {place: spans.get(request, []) for place, request in enumerate(requests.tolist())}
    return row_runs, CommonAttentionMetadata(
        query_start_loc=upload(new_edges, common.query_start_loc.device),
        query_start_loc_cpu=torch.from_numpy(new_edges),
        seq_lens=joined(common.seq_lens, request_runs),
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(requests),
        num_actual_tokens=int(new_edges[-1]),
        max_query_len=int(counts[requests].max()),
        max_seq_len=int(lengths.max()),
        block_table_tensor=joined(common.block_table_tensor, request_runs),
        slot_mapping=joined(common.slot_mapping, row_runs),
        is_prefilling=None
        if common.is_prefilling is None
        else joined(common.is_prefilling, request_runs),
        mm_req_doc_ranges=spans,
    )


def joined(tensor: Tensor, runs: list[slice]) -> Tensor:
    """Joins the tensor's runs of rows. A single run, as is usual, gives a view."""
    return tensor[runs[0]] if len(runs) == 1 else torch.cat([tensor[run] for run in runs])


def _edges(common: CommonAttentionMetadata) -> np.ndarray:
    """Returns [requests + 1]: where each request's rows start."""
    return common.query_start_loc_cpu[: common.num_reqs + 1].numpy()


def consecutive_runs(numbers: list[int]) -> list[slice]:
    """Groups ascending numbers into slices, with a new slice at each gap."""
    runs = []
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        runs.append(slice(run[0], run[-1] + 1))
    return runs
