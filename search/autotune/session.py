"""What a process keeps between new keys: its databases, and workers that end when idle."""

import atexit
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch

from nosa_tune.search.autotune.database import Database
from nosa_tune.search.core import measuring
from nosa_tune.search.core.tuner import Tuner
from nosa_tune.search.core.workers.gpus import GpuWorkers, compiler_pool, workers_for
from nosa_tune.search.core.workers.worker import Failure, Stopped, WorkerPool

IDLE_SECONDS = 20  # a measuring worker holds a CUDA context, and each compiler holds PyTorch


class Session:
    def __init__(self) -> None:
        self.database = cache(Database)
        self._kept = defaultdict[Database, set[str]](set)
        self._lock = threading.Lock()
        self._idle = threading.Timer(0, self.close)
        self._workers: tuple[object, GpuWorkers] | None = None
        self._lone_compiler: WorkerPool | None = None

    def kept(self, database: Database) -> set[str]:
        """The kernels whose exported winners have been copied into it."""
        return self._kept[database]

    def lone_compiler(self) -> WorkerPool:
        """Gives a compiler for reading a kernel's IR, where the interpreter's workers have none."""
        self._lone_compiler = self._lone_compiler or compiler_pool(cores=1)
        return self._lone_compiler

    @contextmanager
    def tuner(self, database: Database, device: torch.device) -> Iterator[Tuner]:
        """Gives a tuner to one thread at a time."""
        if device.type == "cuda":
            # Before the locks, as this may wait for another process.
            torch.cuda.current_stream().synchronize()
        with self._lock:
            self._idle.cancel()
            # They start while the database is opened.
            tuner = Tuner([self._workers_for(device)], database, seed=0)
            try:
                with database.turn():
                    yield tuner
                    _release_memory(tuner)
            except BaseException:
                self.close()
                raise
            self._idle = threading.Timer(IDLE_SECONDS, self._close_if_idle)
            self._idle.daemon = True
            self._idle.start()

    def _workers_for(self, device: torch.device) -> GpuWorkers:
        """Workers start with the caller's settings, so they serve only while those hold."""
        settings = (
            device,
            list(sys.path),
            {name: value for name, value in os.environ.items() if "TRITON" in name},
        )
        if self._workers is None or self._workers[0] != settings:
            self.close()
            [workers] = workers_for([device])
            self._workers = settings, workers
            workers.measurer.start_early(measuring.open_device, device)
            if workers.compilers:
                workers.compilers.start_early()
        return self._workers[1]

    def _close_if_idle(self) -> None:
        if self._lock.acquire(blocking=False):
            self.close()
            self._lock.release()

    def close(self) -> None:
        if self._workers:
            self._workers[1].close()
        if self._lone_compiler:
            self._lone_compiler.close()
        self._workers = None
        self._lone_compiler = None


def _release_memory(tuner: Tuner) -> None:
    with tuner.gpus[0].measurer.borrow() as worker, suppress(Failure, Stopped):
        if worker.is_running:
            worker.call(tuner.measure_seconds, measuring.release)


current = cache(Session)
# The parent's workers and locks are not the child's.
os.register_at_fork(after_in_child=current.cache_clear)
atexit.register(lambda: current().close())
