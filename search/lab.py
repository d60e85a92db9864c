"""What the studies of one search share: the GPU, the store and the workers."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import triton

from nosa_tune.db.store import Store
from nosa_tune.errors import SearchError
from nosa_tune.kernel_templates.workload import Gpu
from nosa_tune.search import measuring
from nosa_tune.search.subjects import Job, TemplateJob
from nosa_tune.search.workers import Failure, Pool, Result, Worker

MOST_COMPILERS = 16  # each holds PyTorch in memory
PATIENCE_SECONDS = 900  # for the steps that try no new candidate


@dataclass
class Lab:
    gpu: Gpu
    store: Store
    compilers: Pool | None  # the interpreter compiles nothing
    measurers: Pool
    seed: int
    compile_seconds: float = 180
    measure_seconds: float = 20  # for a template on a GPU, which takes milliseconds
    outcomes: list[str] = field(default_factory=list)  # the status of each new measurement

    @classmethod
    def open(cls, gpu: Gpu, store: Store, seed: int) -> "Lab":
        if not gpu.arch:
            return cls(gpu, store, None, Pool(1, {"TRITON_INTERPRET": "1"}), seed)
        cores = min(max(len(os.sched_getaffinity(0)) - 2, 1), MOST_COMPILERS)  # two stay free to launch and to steer
        compilers = Pool(cores, {"TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"})
        return cls(gpu, store, compilers, Pool(1, {"TRITON_INTERPRET": "0"}), seed)

    @property
    def stamp(self) -> dict[str, Any]:
        """Where a record comes from."""
        return {
            "gpu": self.gpu.name,
            "arch": self.gpu.arch,
            "triton": triton.__version__,
            "torch": str(torch.__version__),
        }

    def time_limit(self, job: Job) -> float:
        """A whole layer may have a kernel to compile, and the interpreter is slow."""
        return self.measure_seconds * (1 if self.gpu.arch and isinstance(job, TemplateJob) else 10)

    def prepare(self, worker: Worker, job: Job) -> None:
        self.insist(worker, f"setting up {job.name}", measuring.prepare, job)

    def insist(self, worker: Worker, step: str, function: Callable[..., Result], *arguments: Any) -> Result:
        """A call whose failure is no candidate's fault."""
        try:
            return worker.call(PATIENCE_SECONDS, function, *arguments)
        except Failure as failure:
            raise SearchError(f"{step} failed ({failure.status}): {failure.detail}") from None

    def close(self) -> None:
        """Ends the workers. Every call to one, now or later, raises `Stopped`."""
        for pool in filter(None, (self.compilers, self.measurers)):
            pool.close()
