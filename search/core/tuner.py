"""What the studies of one search share: the store and the GPUs' workers."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, Protocol

from nosa_tune.db.records import Measurement, Record, Winner
from nosa_tune.errors import SearchError
from nosa_tune.search.core.workers.gpus import GpuWorkers
from nosa_tune.search.core.workers.worker import Lost, Result

ATTEMPTS = 5  # at one task, whose GPU is lost each time


class Records(Protocol):
    """As much of a store as a search needs."""

    path: Path

    def winners(self, **equal: Any) -> list[Winner]: ...

    def measurements(self, **equal: Any) -> list[Measurement]: ...

    def save(self, *records: Record) -> None: ...


class Tuner:
    measure_seconds: float = 20  # for one config of a kernel, which takes milliseconds

    def __init__(self, gpus: list[GpuWorkers], store: Records, seed: int) -> None:
        self.gpus = gpus
        self.store = store
        self.seed = seed
        self.stamp = gpus[0].stamp
        self.device = gpus[0].device
        self.gpu = gpus[0].gpu
        self.outcomes: list[str] = []  # the status of each new measurement
        self.on_measurement: Callable[[], None] = lambda: None
        self._alive = list(gpus)
        self._lock = threading.Lock()

    def record(self, measurement: Measurement) -> None:
        self.store.save(measurement)
        self.outcomes.append(measurement.status)
        self.on_measurement()

    def on_a_gpu(self, task: Callable[[GpuWorkers], Result]) -> Result:
        """Runs a whole task on the least busy card, so that its times compare.

        If that is lost, it starts again.
        """
        for _ in range(ATTEMPTS):
            with self._lock:
                if not self._alive:
                    break
                workers = min(self._alive, key=lambda workers: workers.tasks)
                workers.tasks += 1
            try:
                return task(workers)
            except Lost:
                if not workers.is_alive():
                    self._alive = [other for other in self._alive if other is not workers]
            finally:
                with self._lock:
                    workers.tasks -= 1
        raise SearchError("the cluster's workers were lost; run the same command to continue")

    def in_threads(
        self, task: Callable[[Any], Result], items: Iterable[Any], count: int
    ) -> list[Result]:
        """Returns the task's result for each item.

        An error in one, or Ctrl-C, closes the workers and so ends the others.
        """
        with ThreadPoolExecutor(count) as threads:
            futures = [threads.submit(task, item) for item in items]
            try:
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException:
                self.close()
                raise
        return [future.result() for future in futures]

    def close(self) -> None:
        for workers in self.gpus:
            workers.close()
