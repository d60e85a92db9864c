"""Keeping FlashAttention 3's scratch within what was set aside for it.

When a batch's chunks are all short, FlashAttention may *split* the keys, and add up a partial
result for each split. It chooses their number as if the batch had one request, and then makes
room for all of the batch's tokens. For 256 short questions on a long document that is 2 GB or
more, which vLLM does not leave free. Taking our long chunks out of a batch can leave just such
a batch behind.
"""

import math
from dataclasses import dataclass
from typing import Any

from nosa_tune.kernel_templates.workload import Workload

SPLIT_BYTES = 512 << 20
FLOAT32_BYTES = 4
# These describe FlashAttention's own choice, so that we can tell the most that it may take.
LEAST_KEYS_IN_A_TILE = 64
UNSPLIT_KEY_TILES = 4  # It never splits so few.
BUSY_SHARE = 0.8  # of the multiprocessors. With as many tiles of queries, it does not split.
SPLITS_TO_EVEN_OUT = 8  # It may take so many just to fill its last wave of programs.


@dataclass(frozen=True)
class SplitLimit:
    heads: Workload
    multiprocessors: int

    def apply(self, metadata: Any) -> None:
        """Lowers the splits in vLLM's description of a batch, if they might not fit."""
        is_fixed = metadata.max_num_splits > 0  # as for a batch that is small enough for a graph
        if is_fixed or not metadata.num_actual_tokens:
            return
        # A partial result is a head's channels and their log-sum-exp.
        token_bytes = self.heads.q_heads * (self.heads.head_dim + 1) * FLOAT32_BYTES
        fitting = max(SPLIT_BYTES // (metadata.num_actual_tokens * token_bytes), 1)
        if self._most_chosen(metadata.max_query_len, metadata.max_seq_len) > fitting:
            metadata.max_num_splits = fitting
            # This schedule was for more splits. Without one, FlashAttention makes its own.
            metadata.scheduler_metadata = None

    def _most_chosen(self, queries: int, keys: int) -> int:
        """Bounds FlashAttention's splits, from the batch's longest chunk and longest sequence."""
        rows_in_a_tile = 192 if self.heads.head_dim == 64 else 128
        query_tiles = self.heads.kv_heads * math.ceil(queries * self.heads.group / rows_in_a_tile)
        key_tiles = math.ceil(keys / LEAST_KEYS_IN_A_TILE)
        if query_tiles >= BUSY_SHARE * self.multiprocessors or key_tiles <= UNSPLIT_KEY_TILES:
            return 1
        to_fill_the_gpu = math.ceil(self.multiprocessors / query_tiles)
        return min(max(to_fill_the_gpu, SPLITS_TO_EVEN_OUT), key_tiles)
