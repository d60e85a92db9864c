"""The prompts that a benchmark reads: random tokens, or passages of a real text."""

from dataclasses import dataclass

import numpy as np

from nosa_tune.errors import InputError


def random_ids(vocab: int, batch: int, seqlen: int) -> np.ndarray:
    return np.random.default_rng(0).integers(vocab, size=(batch, seqlen))


@dataclass(frozen=True)
class RealText:
    name: str  # of its file
    ids: list[int]

    def check_length(self, seqlen: int) -> None:
        if len(self.ids) < seqlen:
            raise InputError(
                f"{self.name} has {len(self.ids):,} tokens, too few for a --seqlen of {seqlen:,}"
            )

    def passages(self, batch: int, seqlen: int) -> np.ndarray:
        """Returns [batch, seqlen], spread evenly over the text. In a short text they overlap."""
        self.check_length(seqlen)
        starts = np.linspace(0, len(self.ids) - seqlen, batch).astype(int)
        return np.array([self.ids[start : start + seqlen] for start in starts])
