"""The store as an autotuned kernel uses it. One that cannot be used costs a warning, never the program or a check."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from filelock import Timeout

from nosa_tune.db import exchange
from nosa_tune.db.documents import lock_for
from nosa_tune.db.records import Json, Measurement, Record, Status, Winner
from nosa_tune.db.store import Store
from nosa_tune.errors import DatabaseError
from nosa_tune.search.autotune.naming import as_label
from nosa_tune.search.autotune.summary import say
from nosa_tune.utils.gpu import Gpu

HARMFUL = Status.WRONG, Status.DISAGREES, Status.CRASH, Status.TIMEOUT
QUIET_SECONDS = 2  # of waiting for another process
Row = TypeVar("Row")


@cache
def read_winners(paths: tuple[str, ...]) -> list[Winner]:
    """Those that a library ships, in files or folders of exports."""
    files = list[Path]()
    for path in map(Path, paths):
        if not path.exists():
            warnings.warn(f"there are no winners at {path}, so kernels are tuned here", stacklevel=1)
        files += [path] if path.is_file() else sorted(path.glob("*.json"))
    return [winner for file in files for winner in exchange.read(file).winners]


class Database:
    def __init__(self, path: Path) -> None:
        self.path, self._stores, self._has_warned = path, dict[bool, Store](), False

    def winners(self, **equal: Any) -> list[Winner]:
        return self._read(lambda store: store.winners(**equal))

    def winners_near(self, workload: Json, **equal: Any) -> list[Winner]:
        return self._read(lambda store: store.winners_near(workload, **equal))

    def measurements(self, **equal: Any) -> list[Measurement]:
        return self._read(lambda store: store.measurements(**equal))

    def harmful(self, gpu: Gpu, kernel: str, code: str) -> set[str]:
        """The labels of the configs that have done harm under any key."""
        return set(map(as_label, self._read(lambda store: store.configs_with(HARMFUL, gpu.name, kernel, code))))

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

    def _read(self, query: Callable[[Store], list[Row]]) -> list[Row]:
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
