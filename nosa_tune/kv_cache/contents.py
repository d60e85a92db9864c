"""What is behind a cache."""

from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
from torch import Tensor

from nosa_tune.kv_cache.storage import Storage


@dataclass(eq=False)
class Contents:
    """Each sequence's tokens, and a storage that has read the first `storage.lengths` of them.

    The tokens are what a cache holds. Any that the storage lacks are read at the start of the next call.
    """

    ids: list[np.ndarray]
    storage: Storage
    logits: Tensor | None = None  # [batch, vocab] after the last tokens, if they are known
    drawn: list[list[int]] = field(default_factory=list)  # by a generation that is under way, and not yet in `ids`

    @property
    def lengths(self) -> list[int]:
        return [len(ids) + len(more) for ids, more in zip_longest(self.ids, self.drawn, fillvalue=())]

    def hold(self, ids: list[np.ndarray]) -> None:
        """Takes these tokens in place of its own. The storage keeps as much as the two have in common."""
        common = list(map(_common_prefix, self.ids, ids))
        if not common == self.lengths == list(map(len, ids)):
            self.logits = None
        self.ids = ids
        # The keys of a sequence that is cut back must be those of its new length.
        self.storage.rewind(common, list(map(min, self.storage.lengths, common)))

    def select(self, sequences: list[int], capacities: list[int]) -> "Contents":
        """A copy of each of these, in so many blocks."""
        logits = None if self.logits is None else self.logits[sequences]
        return Contents([self.ids[index] for index in sequences], self.storage.select(sequences, capacities), logits)


def _common_prefix(ours: np.ndarray, theirs: np.ndarray) -> int:
    both = min(len(ours), len(theirs))
    return int(np.append(ours[:both] != theirs[:both], True).argmax())
