"""GPUs on a Ray cluster.

Each is an actor that hosts ordinary workers, so a candidate can never take one down.
"""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import ray
import torch
from ray.exceptions import GetTimeoutError, RayActorError, RayError

from nosa_tune.engine.methods import tunables
from nosa_tune.errors import InputError, SearchError
from nosa_tune.search.core.workers.fork_server import ForkServer
from nosa_tune.search.core.workers.gpus import (
    MOST_COMPILERS,
    GpuWorkers,
    insist,
    stamp_of,
    workers_for,
)
from nosa_tune.search.core.workers.worker import (
    START_SECONDS,
    Failure,
    Lost,
    Result,
    Stopped,
    Worker,
    WorkerPool,
)
from nosa_tune.utils.fingerprint import digest
from nosa_tune.utils.host import cores as usable_cores

PLACEMENT_SECONDS = 120  # for Ray to start an actor, or to start it again


def _code() -> str:
    return digest(tunable.fingerprint for tunable in tunables().values())


class _Host:
    """The actor."""

    def __init__(self, device: torch.device) -> None:
        cores = usable_cores() // max(self._gpus_on_this_node(), 1)
        [gpu] = workers_for([device], cores)
        self.device = device
        self.workers = [*gpu.measurer, *(gpu.compilers or ())]

    def describe(self) -> tuple[dict[str, Any], str, int]:
        return stamp_of(self.device), _code(), len(self.workers)

    def call(self, index: int, *request: Any) -> Any:
        try:
            return self.workers[index % len(self.workers)].call(*request)
        except Failure as failure:
            return failure

    @staticmethod
    def _gpus_on_this_node() -> int:
        here = ray.get_runtime_context().get_node_id()
        return int(
            next(node["Resources"].get("GPU", 0) for node in ray.nodes() if node["NodeID"] == here)
        )


class _RemoteWorker(Worker):
    def __init__(self, host: Any, index: int) -> None:
        super().__init__(ForkServer({}))  # which it never starts
        self._host = host
        self._index = index

    def call(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        if self._closed:
            raise Stopped
        try:
            pending = self._host.call.remote(self._index, seconds, function, *arguments)
            reply = ray.get(pending, timeout=seconds + START_SECONDS + PLACEMENT_SECONDS)
        except (RayActorError, GetTimeoutError):
            raise Stopped if self._closed else Lost from None
        if isinstance(reply, Failure):
            raise reply
        return reply


@dataclass(eq=False)
class _RemoteWorkers(GpuWorkers):
    host: Any = field(kw_only=True)

    def evaluate(self, function: Callable[..., Result], *arguments: Any) -> Result:
        with self.measurer.borrow() as worker:
            return insist(worker, "asking a node", function, *arguments)

    def is_alive(self) -> bool:
        """Whether Ray has started the actor again, on a node like the first."""
        try:
            again = self.host.describe.options(max_task_retries=-1).remote()
            return ray.get(again, timeout=PLACEMENT_SECONDS)[:2] == (self.stamp, _code())
        except RayError:
            return False

    def close(self) -> None:
        super().close()
        ray.kill(self.host)  # its workers end with it


@contextmanager
def cluster_gpus(address: str) -> Iterator[list[GpuWorkers]]:
    """Gives workers for each of the cluster's free GPUs or, if it has none, each free CPU."""
    connects = not ray.is_initialized()
    try:
        if connects:
            url = urlsplit(address if "//" in address else f"//{address}")
            if url.port:
                # Ray would retry for minutes.
                socket.create_connection((url.hostname, url.port), timeout=10).close()
            ray.init(address, logging_level="ERROR", log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot reach the Ray cluster at {address}: {error}") from error
    try:
        yield _open_gpus()
    finally:
        if connects:
            ray.shutdown()


def _open_gpus() -> list[GpuWorkers]:
    on_gpu = "GPU" in ray.cluster_resources()
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    resource = "GPU" if on_gpu else "CPU"
    options = {
        "num_gpus": int(on_gpu),
        "num_cpus": int(not on_gpu),
        "max_concurrency": MOST_COMPILERS + 2,
    }
    actor = ray.remote(_Host).options(**options, max_restarts=-1)
    hosts = [actor.remote(device) for _ in range(int(ray.available_resources().get(resource, 0)))]
    if not hosts:
        raise SearchError(f"the Ray cluster has no free {resource}")
    try:
        described = ray.get([host.describe.remote() for host in hosts], timeout=PLACEMENT_SECONDS)
    except RayError as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise SearchError(
            f"a node could not start; each needs nosa-tune installed: {cause}"
        ) from error

    gpus: list[GpuWorkers] = []
    for host, (stamp, code, count) in zip(hosts, described, strict=True):
        if (stamp["triton"], code) != (stamp_of(torch.device("cpu"))["triton"], _code()):
            raise SearchError(
                "every node needs the same nosa-tune and Triton as this machine, but one differs"
            )
        if stamp["gpu"] != described[0][0]["gpu"]:
            raise SearchError(
                f"a search is for one GPU model, not {stamp['gpu']} and {described[0][0]['gpu']}"
            )
        measurer, *compilers = (_RemoteWorker(host, index) for index in range(count))
        pool = WorkerPool(compilers) if compilers else None
        gpus.append(_RemoteWorkers(device, stamp, WorkerPool([measurer]), pool, host=host))
    return gpus
