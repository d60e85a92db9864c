"""Where a search runs: each GPU has a worker that measures, and shares its machine's compilers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton

from nosa_tune.errors import SearchError
from nosa_tune.search.core.workers.fork_server import ForkServer
from nosa_tune.search.core.workers.worker import Failure, Result, Worker, WorkerPool
from nosa_tune.utils import host
from nosa_tune.utils.gpu import Gpu, parse_device

MOST_COMPILERS = 16
COMPILER_BYTES = 1 << 30  # one compiler's memory, for a large kernel
PATIENCE_SECONDS = 900  # for the steps that try no new candidate


@dataclass(eq=False)
class GpuWorkers:
    device: torch.device  # as its workers name it
    stamp: dict[str, Any]  # where its records come from
    measurer: WorkerPool
    compilers: WorkerPool | None  # the interpreter compiles nothing
    tasks: int = 0  # that are under way here

    @property
    def gpu(self) -> Gpu:
        return Gpu(self.stamp["gpu"], self.stamp["arch"])

    def evaluate(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Calls a harmless function on the GPU's machine."""
        return function(*arguments)

    def is_alive(self) -> bool:
        return True

    def close(self) -> None:
        """Ends the workers. Every call to one, now or later, raises `Stopped`."""
        for pool in filter(None, (self.compilers, self.measurer)):
            pool.close()


def stamp_of(device: torch.device) -> dict[str, Any]:
    gpu = Gpu.of(device)
    return {
        "gpu": gpu.name,
        "arch": gpu.arch,
        "triton": triton.__version__,
        "torch": str(torch.__version__),
    }


def compiler_pool(cores: int) -> WorkerPool:
    server = ForkServer({"TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"})
    count = min(cores, host.free_memory() // COMPILER_BYTES - 2, MOST_COMPILERS)
    return WorkerPool([Worker(server) for _ in range(max(count, 1))])


def local_gpus(name: torch.device | str | None) -> list[GpuWorkers]:
    """Takes the device that an index names, or else every GPU of the current one's model."""
    first = parse_device(name)
    devices = [first]
    if first.type == "cuda" and (name is None or torch.device(name).index is None):
        visible = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
        devices = [device for device in visible if Gpu.of(device) == Gpu.of(first)]
    return workers_for(devices)


def workers_for(devices: list[torch.device], cores: int | None = None) -> list[GpuWorkers]:
    """Makes the devices' workers. No process starts until it is first called.

    One core stays free to steer, and one for each GPU to launch.
    """
    on_gpu = devices[0].type == "cuda"
    server = ForkServer({"TRITON_INTERPRET": str(int(not on_gpu))})
    compilers = compiler_pool((cores or host.cores()) - 1 - len(devices)) if on_gpu else None
    return [
        GpuWorkers(device, stamp_of(device), WorkerPool([Worker(server)]), compilers)
        for device in devices
    ]


def insist(worker: Worker, step: str, function: Callable[..., Result], *arguments: Any) -> Result:
    """Makes a call whose failure is no candidate's fault."""
    try:
        return worker.call(PATIENCE_SECONDS, function, *arguments)
    except Failure as failure:
        raise SearchError(f"{step} failed ({failure.status}): {failure.detail}") from None
