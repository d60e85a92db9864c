"""What a process keeps from one new key to the next: its databases, and workers that end when they have been idle."""

import atexit
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar

import torch

from nosa_tune.basics.gpu import Gpu
from nosa_tune.db.documents import updating
from nosa_tune.db.records import Status
from nosa_tune.db.store import Store
from nosa_tune.dispatch.winners import Winners
from nosa_tune.errors import DatabaseError, InputError
from nosa_tune.search.autotune.naming import as_label
from nosa_tune.search.core import measuring
from nosa_tune.search.core.gpus import GpuWorkers, workers_for
from nosa_tune.search.core.tuner import Tuner
from nosa_tune.search.core.workers import Failure, Stopped

IDLE_SECONDS = 20  # a measuring worker holds a CUDA context, and each compiler holds PyTorch
HARMFUL = Status.WRONG, Status.DISAGREES, Status.CRASH, Status.TIMEOUT, Status.RUN_ERROR
Row = TypeVar("Row")


class Database:
    """One that cannot be used costs a warning, never the program."""

    def __init__(self, path: Path) -> None:
        self._paths = [path]
        # Both are as they were when this process last tuned.
        self.winners, self.failed = cache(self._winners), cache(self._failed)

    def _winners(self, gpu: Gpu) -> Winners:
        return Winners(gpu, self._read(lambda store: store.results().winners))

    def _failed(self, gpu: Gpu, kernel: str) -> set[str]:
        """The labels of the kernel's configs that have done harm, under any key."""
        measured = self._read(lambda store: store.measurements(gpu=gpu.name, template=kernel))
        return {as_label(one.config) for one in measured if one.status in HARMFUL}

    def _read(self, query: Callable[[Store], Iterable[Row]]) -> list[Row]:
        rows = list[Row]()
        for path in filter(os.path.exists, reversed(self._paths)):
            try:
                rows += query(Store(path, writable=False))
            except DatabaseError as error:
                warnings.warn(f"{error}. Going on without it.", stacklevel=1)
        return rows

    @cached_property
    def _store(self) -> Store:
        try:
            store = Store(self._paths[0], writable=True)
            with updating(store.path):
                return store
        except (DatabaseError, InputError) as error:
            warnings.warn(f"{error}. What is tuned now will not be kept.", stacklevel=1)
        self._folder = tempfile.TemporaryDirectory(prefix="nosa-tune-")
        self._paths.append(Path(self._folder.name) / "tuned.db")
        return Store(self._paths[-1], writable=True)

    @contextmanager
    def locked(self) -> Iterator[Store]:
        """Processes take turns, so that none repeats another's work or disturbs its times."""
        with updating(self._store.path):
            self.winners.cache_clear()
            try:
                yield self._store
            finally:
                self.winners.cache_clear()
                self.failed.cache_clear()


class Session:
    def __init__(self) -> None:
        self.database = cache(Database)
        self._lock, self._idle = threading.Lock(), threading.Timer(0, self.close)
        self._workers: tuple[object, GpuWorkers] | None = None

    @contextmanager
    def tuner(self, database: Database, device: torch.device) -> Iterator[Tuner]:
        """One thread at a time gets one."""
        if device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # before the locks, as this may wait for another process
        with self._lock, database.locked() as store:
            self._idle.cancel()
            tuner = Tuner([self._workers_for(device)], store, seed=0)
            try:
                yield tuner
            except BaseException:
                self.close()
                raise
            with tuner.gpus[0].measurer.borrow() as worker, suppress(Failure, Stopped):
                if worker.is_running:
                    worker.call(tuner.measure_seconds, measuring.release)
            self._idle = threading.Timer(IDLE_SECONDS, self._close_if_idle)
            self._idle.daemon = True
            self._idle.start()

    def _workers_for(self, device: torch.device) -> GpuWorkers:
        """Workers start with the caller's settings, so they serve only while those stay the same."""
        settings = device, list(sys.path), {name: value for name, value in os.environ.items() if "TRITON" in name}
        if self._workers is None or self._workers[0] != settings:
            self.close()
            self._workers = settings, workers_for([device])[0]
        return self._workers[1]

    def _close_if_idle(self) -> None:
        if self._lock.acquire(blocking=False):
            self.close()
            self._lock.release()

    def close(self) -> None:
        if self._workers:
            self._workers[1].close()
        self._workers = None


current = cache(Session)
os.register_at_fork(after_in_child=current.cache_clear)  # the parent's workers and locks are not the child's
atexit.register(lambda: current().close())
