"""The KV cache, as users see it."""

import operator
from collections.abc import Hashable, Sequence

import numpy as np

from nosa_tune.errors import InputError
from nosa_tune.runtime.storage import Storage


class Cache:
    """What a model has read of each sequence in a batch. `Model.new_cache` and `Model.prefill` make one.

    With offload, K and V are in pinned host memory, and the GPU holds only what selection needs.
    Dropping the last reference frees both.
    """

    def __init__(self, storage: Storage, owner: Hashable) -> None:
        self._storage, self._owner = storage, owner
        self._ids = [np.empty(0, np.int64) for _ in storage.lengths]  # past a sequence's length they mean nothing

    @property
    def lengths(self) -> list[int]:
        """The tokens held for each sequence."""
        return list(self._storage.lengths)

    def truncate(self, length: int | Sequence[int]) -> None:
        """Forgets all but the first `length` tokens: one number for all sequences, or one each. Keeps the memory."""
        held = self._storage.lengths
        limits = list(length) if isinstance(length, Sequence) else [length] * len(held)
        if len(limits) != len(held) or not all(hasattr(limit, "__index__") and limit >= 0 for limit in limits):
            raise InputError(f"cannot truncate {len(held)} sequences to {length!r} tokens")
        self._storage.lengths = list(map(min, held, map(operator.index, limits)))

    def reset(self) -> None:
        """Empties the cache for new prompts. Keeps the memory."""
        self.truncate(0)

    def _note(self, starts: Sequence[int], new_ids: Sequence[Sequence[int] | np.ndarray]) -> None:
        """Records the tokens that the storage now has from `starts` on."""
        parts = zip(self._ids, starts, new_ids, strict=True)
        self._ids = [np.concatenate([held[:start], np.asarray(new, np.int64)]) for held, start, new in parts]
        self._storage.lengths = list(map(len, self._ids))

    def __repr__(self) -> str:
        return f"Cache(lengths={self.lengths}, offload={self._storage.offload})"
