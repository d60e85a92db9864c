"""The store as an autotuned kernel uses it.

One that cannot be used costs a warning, never the program or a check.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from filelock import Timeout

from nosa_tune.db.documents import lock_for
from nosa_tune.db.records import Measurement, Record, Winner
from nosa_tune.db.store import Store
from nosa_tune.db.values import Json
from nosa_tune.errors import DatabaseError
from nosa_tune.search.autotune.summary import say

QUIET_SECONDS = 2  # of waiting for another process
Found = TypeVar("Found")


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._stores: dict[bool, Store] = {}
        self._has_warned = False

    def winners(self, **equal: Any) -> list[Winner]:
        return self._read(lambda store: store.winners(**equal))

    def winners_near(self, workload: Json, **equal: Any) -> list[Winner]:
        return self._read(lambda store: store.winners_near(workload, **equal))

    def measurements(self, **equal: Any) -> list[Measurement]:
        return self._read(lambda store: store.measurements(**equal))

    def configs_with(self, statuses: Sequence[str], gpu: str, kernel: str, code: str) -> list[Json]:
        return self._read(lambda store: store.configs_with(statuses, gpu, kernel, code))

    def save(self, *records: Record) -> None:
        with self._at_worst_a_warning():
            self._store(writable=True).save(*records)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Processes take turns, so that none repeats another's work or disturbs its times."""
        with ExitStack() as held:
            with self._at_worst_a_warning():
                lock = lock_for(self._store(writable=True).path)
                try:
                    held.enter_context(lock.acquire(QUIET_SECONDS))
                except Timeout:
                    say(f"waiting for another process, which is tuning into {self.path}")
                    held.enter_context(lock.acquire())
            yield

    def _store(self, *, writable: bool) -> Store:
        if writable not in self._stores or not self.path.exists():
            self._stores[writable] = Store(self.path, writable=writable)
        return self._stores[writable]

    def _read(self, query: Callable[[Store], list[Found]]) -> list[Found]:
        with self._at_worst_a_warning():
            if self.path.exists():
                return query(self._store(writable=False))
        return []

    @contextmanager
    def _at_worst_a_warning(self) -> Iterator[None]:
        try:
            yield
        except (DatabaseError, OSError) as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(f"{error}. What is tuned now will not be kept.", stacklevel=1)
