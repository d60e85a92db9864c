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
    """Replaces the passage's end by short quotations of the rest.

    Each block of the rest offers one run of tokens to quote. Every other run is first scrambled.
    """
    quoted_tokens = int(len(passage) * QUOTED_SHARE)
    body = passage[: len(passage) - quoted_tokens].copy()
    # The first token may be a marker, so no run starts there.
    block_starts = np.arange(1, len(body) - BLOCK_TOKENS + 1, BLOCK_TOKENS)
    offsets = rng.integers(BLOCK_TOKENS - QUOTATION_TOKENS, size=len(block_starts))
    run_starts = block_starts + offsets
    runs = run_starts[:, None] + np.arange(QUOTATION_TOKENS)  # [blocks, QUOTATION_TOKENS] positions

    scrambled = runs[::2, CUE_TOKENS:]
    tokens_in_use = np.unique(passage[1:])
    body[scrambled] = rng.choice(tokens_in_use, scrambled.shape)

    count = math.ceil(quoted_tokens / QUOTATION_TOKENS)
    quoted_runs = rng.choice(runs, count)
    quotations = body[quoted_runs].flatten()
    return np.concatenate([body, quotations[:quoted_tokens]])
