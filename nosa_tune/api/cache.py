"""The KV cache, as users see it."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from torch import Tensor

from nosa_tune.api.turns import Turns
from nosa_tune.engine.engine import Engine
from nosa_tune.engine.memory import check_cache_fits
from nosa_tune.engine.request import Token
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.cache.view import blocks_for
from nosa_tune.kv_cache.contents import Contents
from nosa_tune.kv_cache.file import write_cache
from nosa_tune.kv_cache.storage import Storage, with_room
from nosa_tune.utils.arguments import check_count, to_python
from nosa_tune.utils.gpu import computing_on


class Cache:
    """What a model has read of each sequence in a batch.

    `Model.new_cache` and `Model.prefill` make one.

    With offload, K and V are in pinned host memory, and the GPU holds only what selection needs.
    Dropping the last reference frees both.
    """

    def __init__(self, contents: Contents | Storage, owner: Engine) -> None:
        if isinstance(contents, Storage):
            contents = Contents([np.empty(0, np.int64) for _ in contents.lengths], contents)
        self._contents = contents
        self._owner = owner
        self._turns = Turns()

    @property
    def lengths(self) -> list[int]:
        """The tokens held for each sequence."""
        return self._contents.lengths

    def truncate(self, length: int | Sequence[int] | np.ndarray | Tensor) -> None:
        """Forgets all but the first `length` tokens: one number for all sequences, or one each.

        Keeps the memory.
        """
        given = to_python(length)
        batch = len(self.lengths)
        limits = list(map(to_python, given)) if isinstance(given, Sequence) else [given] * batch
        if len(limits) != batch or not all(
            hasattr(limit, "__index__") and limit >= 0 for limit in limits
        ):
            raise InputError(f"cannot truncate {batch} sequences to {length!r} tokens")
        with self.opened_by(self._owner) as contents:
            contents.hold([ids[:limit] for ids, limit in zip(contents.ids, limits, strict=True)])

    def reset(self) -> None:
        """Empties the cache for new prompts. Keeps the memory."""
        self.truncate(0)

    def fork(self, count: int) -> "Cache":
        """Makes a new cache that has each sequence `count` times in a row, and shares nothing."""
        count = check_count("count", count)
        owner = self._owner
        with self.opened_by(owner) as contents, computing_on(owner.device):
            blocks = [blocks_for(with_room(max(length, 1))) for length in self.lengths]
            check_cache_fits(owner.layout, [count * sum(blocks)])
            sequences = np.arange(len(blocks)).repeat(count).tolist()
            return Cache(contents.select(sequences, [blocks[index] for index in sequences]), owner)

    def save(self, path: str | os.PathLike[str], *, notes: Mapping[str, str] | None = None) -> None:
        """Writes a safetensors file for `Model.load_cache`, with any `notes` in its metadata."""
        with self.opened_by(self._owner) as contents:
            write_cache(Path(path), contents, self._owner.as_owner, notes or {})

    @contextmanager
    def opened_by(self, engine: Engine) -> Iterator[Contents]:
        """Gives the runtime one call at a time. After an error, the tokens are as before."""
        with self._turns.call(), self._transaction(engine) as contents:
            yield contents

    def streamed_by(
        self, engine: Engine, tokens: Callable[[Contents], Iterator[Token]]
    ) -> Generator[Token, None, None]:
        """Does what `opened_by` does for a stream, which may be left at any token."""

        def transaction() -> Generator[Token, None, None]:
            with self._transaction(engine) as contents:
                yield from tokens(contents)

        return self._turns.stream(transaction())

    @contextmanager
    def _transaction(self, engine: Engine) -> Iterator[Contents]:
        if engine is not self._owner:
            raise InputError("the cache does not come from this model")
        before = self._contents.ids
        try:
            yield self._contents
        except GeneratorExit:  # a stream was left early, which is no error
            raise
        except BaseException:
            self._contents.hold(before)
            raise

    def __copy__(self) -> "Cache":
        return self.fork(1)

    def __deepcopy__(self, memo: object) -> "Cache":
        return self.fork(1)

    def __repr__(self) -> str:
        return f"Cache(lengths={self.lengths}, offload={self._contents.storage.layout.offload})"
