"""Adaptive. A query block's tokens choose together, so it matters which are read together."""

import numpy as np

from nosa_tune.attention import DENSE
from nosa_tune.engine.methods.method import Method
from nosa_tune.kernel_templates.cache.batch import Batch
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS


class Adaptive(Method):
    @property
    def for_continuations(self) -> Method:
        return Method(DENSE)

    def last_rows(self, batch: Batch, wanted: np.ndarray) -> np.ndarray:
        """Takes whole query blocks, or a token's logits would depend on which others are kept."""
        blocks = np.concatenate(
            [
                np.arange(start, stop) // BLOCK_TOKENS + first_entry
                for first_entry, start, stop in batch.pieces
            ]
        )
        return np.flatnonzero(np.isin(blocks, blocks[wanted]))
