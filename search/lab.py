"""What the studies of one search share: the store and the stations."""

import threading
from collections.abc import Callable

from nosa_tune.db.store import Store
from nosa_tune.errors import SearchError
from nosa_tune.kernel_templates.workload import Gpu
from nosa_tune.search.layers import Job
from nosa_tune.search.stations import Station
from nosa_tune.search.subjects import TemplateJob
from nosa_tune.search.workers import Lost, Result

ATTEMPTS = 5  # at one task, whose station is lost each time


class Lab:
    compile_seconds: float = 180
    measure_seconds: float = 20  # for a template on a GPU, which takes milliseconds

    def __init__(self, stations: list[Station], store: Store, seed: int) -> None:
        self.stations, self.store, self.seed = stations, store, seed
        self.stamp, self.device = stations[0].stamp, stations[0].device
        self.gpu = Gpu(self.stamp["gpu"], self.stamp["arch"])
        self.outcomes: list[str] = []  # the status of each new measurement
        self._alive, self._lock = list(stations), threading.Lock()

    def at_a_station(self, task: Callable[[Station], Result]) -> Result:
        """Runs a whole task on the least busy card, so that its times compare. If that is lost, it starts again."""
        for _ in range(ATTEMPTS):
            with self._lock:
                if not self._alive:
                    break
                station = min(self._alive, key=lambda station: station.tasks)
                station.tasks += 1
            try:
                return task(station)
            except Lost:
                if not station.is_alive():
                    self._alive = [other for other in self._alive if other is not station]
            finally:
                with self._lock:
                    station.tasks -= 1
        raise SearchError("the cluster's workers were lost; run the same command to continue")

    def time_limit(self, job: Job) -> float:
        """A whole layer may have a kernel to compile, and the interpreter is slow."""
        return self.measure_seconds * (1 if self.gpu.arch and isinstance(job, TemplateJob) else 10)

    def close(self) -> None:
        for station in self.stations:
            station.close()
