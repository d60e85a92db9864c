"""Makes a passage look things up in itself, which plain prose seldom does from far away."""

import math

import numpy as np

from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS

QUOTED_SHARE = 0.25  # of a passage, at its end
QUOTATION_TOKENS = 18
# A quotation's first tokens tell the model where to look. The rest of a scrambled one can be known
# only by looking there.
CUE_TOKENS = 4


def with_quotations(passage: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Replaces the passage's end by short quotations of the rest, one from each block on average.

    In every other block, the run that is quoted is first scrambled.
    """
    quoted_tokens = int(len(passage) * QUOTED_SHARE)
    body = passage[: len(passage) - quoted_tokens].copy()
    # The first token may be a marker, so no run starts there.
    block_starts = np.arange(1, len(body) - BLOCK_TOKENS + 1, BLOCK_TOKENS)
    starts = block_starts + rng.integers(BLOCK_TOKENS - QUOTATION_TOKENS, size=len(block_starts))
    runs = starts[:, None] + np.arange(QUOTATION_TOKENS)  # [blocks, QUOTATION_TOKENS] positions

    scrambled = runs[::2, CUE_TOKENS:]
    body[scrambled] = rng.choice(np.unique(passage[1:]), scrambled.shape)

    count = math.ceil(quoted_tokens / QUOTATION_TOKENS)
    quotations = body[rng.choice(runs, count)]
    return np.concatenate([body, quotations.flatten()[:quoted_tokens]])
