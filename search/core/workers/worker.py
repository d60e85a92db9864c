"""Worker processes with a time limit.

A compiler abort, an illegal access or a hang costs one process and no more.
"""

import gc
import os
import pickle
import queue
import signal
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import psutil
import torch
from triton import knobs
from triton.compiler import CompilationError
from triton.runtime.cache import triton_key
from triton.runtime.errors import OutOfResources, PTXASError

from nosa_tune.db.records import Status
from nosa_tune.errors import CapacityError
from nosa_tune.search.core.workers.fork_server import ForkServer, fork_on_request
from nosa_tune.search.core.workers.interpreter import skip_overflow_checks

Result = TypeVar("Result")
START_SECONDS = 300
END_SECONDS = 10


class Failure(Exception):
    """A call that did not return a result.

    Unless it was `harmless`, its worker is not used again.
    """

    def __init__(self, status: Status, detail: str, harmless: bool = False) -> None:
        super().__init__(status, detail, harmless)
        self.status = status
        self.detail = detail
        self.harmless = harmless

    def __str__(self) -> str:
        return f"{self.status}: {self.detail}"


class Stopped(Exception):
    """The pool was closed. The call in progress says nothing about its candidate."""


class Lost(Exception):
    """The worker's machine went away. That too says nothing about the candidate."""


class Worker:
    """One process, started on the first call and again after any that may have left it unsound."""

    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._lock = threading.Lock()
        self._process: psutil.Process | None = None
        self._closed = False
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (a call may still read it after `close`)
        weakref.finalize(self, self._log.close)
        server.users.add(self)

    def call(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        try:
            if self._process is None:
                self._start()
            self._connection.send((function, arguments))
            reply = self._receive(seconds)
        except (EOFError, OSError, psutil.NoSuchProcess):
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            reply = Failure(Status.CRASH, last_line or "the worker died")
        if not isinstance(reply, Failure):
            return reply
        if not reply.harmless:
            self._kill()
        raise Stopped if self._closed else reply

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def close(self) -> None:
        self._closed = True
        self._kill()
        self._server.leave(self)

    def _start(self) -> None:
        self._log.seek(0)
        self._log.truncate()
        self._connection = self._server.fork(self._log)
        pid = self._receive(START_SECONDS)
        if isinstance(pid, Failure):
            raise pid
        self._process = psutil.Process(pid)
        if self._closed:
            raise EOFError

    def _receive(self, seconds: float) -> Any:
        if self._connection.poll(seconds):
            return self._connection.recv()
        return Failure(Status.TIMEOUT, f"no answer in {seconds:g} s")

    def _kill(self) -> None:
        with self._lock:
            process = self._process
            self._process = None
            if process is not None and process.is_running():
                with suppress(ProcessLookupError, psutil.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGKILL)  # with any ptxas that it started
                    process.wait(END_SECONDS)


class WorkerPool:
    """Workers that threads borrow, one thread at a time each."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers
        # The last one used is the one already started.
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def __len__(self) -> int:
        return len(self._workers)

    def __iter__(self) -> Iterator[Worker]:
        return iter(self._workers)

    @contextmanager
    def borrow(self) -> Iterator[Worker]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)

    def start_early(self, function: Callable[..., object] = os.getpid, *arguments: Any) -> None:
        """Starts one worker in the background, since its imports take seconds.

        A failure shows again in a real call.
        """

        def start() -> None:
            with self.borrow() as worker, suppress(Failure, Stopped):
                worker.call(START_SECONDS, function, *arguments)

        threading.Thread(target=start, daemon=True).start()

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def main(descriptor: int, parent: int) -> None:
    """What a fork server runs."""
    if knobs.runtime.interpret:
        skip_overflow_checks()
    else:
        triton_key()  # every compile needs it
    gc.freeze()  # or each worker's collections would walk, and so copy, all of PyTorch's objects
    fork_on_request(descriptor, parent, _serve)


def _serve(connection: Connection) -> None:
    connection.send(os.getpid())
    while True:
        request = connection.recv_bytes()
        try:
            function, arguments = pickle.loads(request)  # imports a user's template, which may fail
            connection.send(function(*arguments))
        except Failure as failure:
            connection.send(failure)
        except Exception as error:
            status = _status_of(error) if _cuda_works() else Status.CRASH
            detail = f"{type(error).__name__}: {str(error).strip()[-300:]}"
            is_harmless = status not in (Status.OUT_OF_MEMORY, Status.CRASH)
            connection.send(Failure(status, detail, harmless=is_harmless))


def _cuda_works() -> bool:
    """Whether CUDA still works. An illegal access breaks it for the rest of the process."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _status_of(error: Exception) -> Status:
    if isinstance(error, OutOfResources):
        return Status.SHARED_MEMORY
    if isinstance(error, CompilationError | PTXASError):
        return Status.COMPILE_ERROR
    if isinstance(error, torch.OutOfMemoryError | CapacityError):
        return Status.OUT_OF_MEMORY
    return Status.RUN_ERROR
