"""The KV cache, as users see it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from nosa_tune.errors import InputError
from nosa_tune.runtime.engine import Engine
from nosa_tune.runtime.memory import Need, computing_on
from nosa_tune.runtime.options import plain
from nosa_tune.runtime.storage import Storage


@dataclass
class Contents:
    """Each sequence's tokens, and a storage that has read the first `storage.lengths` of them.

    The tokens are what a cache holds. Any that the storage lacks are read at the start of the next call.
    """

    ids: list[np.ndarray]
    storage: Storage

    def keep(self, ids: list[np.ndarray]) -> None:
        """Holds these in place of its own, of which they are a prefix or a continuation."""
        self.ids = ids
        self.storage.lengths = list(map(min, self.storage.lengths, map(len, ids)))


class Cache:
    """What a model has read of each sequence in a batch. `Model.new_cache` and `Model.prefill` make one.

    With offload, K and V are in pinned host memory, and the GPU holds only what selection needs.
    Dropping the last reference frees both.
    """

    def __init__(self, storage: Storage, owner: Engine) -> None:
        self._contents, self._owner = Contents([np.empty(0, np.int64) for _ in storage.lengths], storage), owner
        self._lock, self._in_call = threading.RLock(), False

    @property
    def lengths(self) -> list[int]:
        """The tokens held for each sequence."""
        return list(map(len, self._contents.ids))

    def truncate(self, length: int | Sequence[int] | np.ndarray | Tensor) -> None:
        """Forgets all but the first `length` tokens: one number for all sequences, or one each. Keeps the memory."""
        limits = (
            list(map(plain, given)) if isinstance(given := plain(length), Sequence) else [given] * len(self.lengths)
        )
        if len(limits) != len(self.lengths) or not all(hasattr(limit, "__index__") and limit >= 0 for limit in limits):
            raise InputError(f"cannot truncate {len(self.lengths)} sequences to {length!r} tokens")
        with self.opened_by(self._owner) as contents:
            contents.keep([ids[:limit] for ids, limit in zip(contents.ids, limits, strict=True)])

    def reset(self) -> None:
        """Empties the cache for new prompts. Keeps the memory."""
        self.truncate(0)

    @contextmanager
    def opened_by(self, engine: Engine) -> Iterator[Contents]:
        """For the runtime: one call at a time, after which an error leaves the same tokens as before."""
        if engine is not self._owner:
            raise InputError("the cache does not come from this model")
        with self._lock:
            if self._in_call:
                raise InputError("the cache cannot be used from within a call that is using it")
            self._in_call, before = True, self._contents.ids
            try:
                yield self._contents
            except BaseException:
                self._contents.keep(before)
                raise
            finally:
                self._in_call = False

    def __copy__(self) -> "Cache":
        """A copy shares no state with the original."""
        with self.opened_by(self._owner) as contents, computing_on(contents.storage.device):
            storage, copy = contents.storage, Cache(contents.storage, self._owner)
            on_device, pinned = storage.bytes_for(storage.capacities)
            Need(cache=on_device, pinned=pinned).check(storage.device)
            copy._contents = Contents(contents.ids, storage.select(range(len(contents.ids)), storage.capacities))
            return copy

    def __deepcopy__(self, memo: object) -> "Cache":
        return self.__copy__()

    def __repr__(self) -> str:
        return f"Cache(lengths={self.lengths}, offload={self._contents.storage.offload})"
