"""Worker processes with a time limit. A compiler abort, an illegal access or a hang costs one process and no more."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

import torch
from triton.compiler import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from nosa_tune.db.records import Status
from nosa_tune.errors import CapacityError

Result = TypeVar("Result")
START_SECONDS = 300
IN_A_WORKER = "NOSA_TUNE_WORKER"  # set in its environment, so that it starts no search of its own


class Failure(Exception):
    """A call that did not return a result. Unless it was `harmless`, its worker is not used again."""

    def __init__(self, status: Status, detail: str, harmless: bool = False) -> None:
        super().__init__(status, detail, harmless)
        self.status, self.detail, self.harmless = status, detail, harmless

    def __str__(self) -> str:
        return f"{self.status}: {self.detail}"


class Stopped(Exception):
    """The pool was closed. The call in progress says nothing about its candidate."""


class Lost(Exception):
    """The worker's machine went away. That too says nothing about the candidate."""


class Worker:
    """One process, started on the first call and again after any that may have left it unsound."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment, self._lock = environment, threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def call(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        try:
            if self._process is None:
                self._start()
            self._connection.send((function, arguments))
            reply = self._receive(seconds)
        except (EOFError, OSError):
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

    def _start(self) -> None:
        with self._lock:
            if self._closed:
                raise Stopped
            self._connection, theirs = Pipe()
            self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
            path = list(map(str, sys.path))
            code = f"import sys; sys.path = {path!r}; import {__name__} as me; me.serve(*map(int, sys.argv[1:]))"
            self._process = subprocess.Popen(
                [sys.executable, "-c", code, str(theirs.fileno()), str(os.getpid())],
                env={**os.environ, **self._environment, IN_A_WORKER: "1"},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C goes to the coordinator alone
            )
            theirs.close()
        self._receive(START_SECONDS)

    def _receive(self, seconds: float) -> Any:
        if self._connection.poll(seconds):
            return self._connection.recv()
        return Failure(Status.TIMEOUT, f"no answer in {seconds:g} s")

    def _kill(self) -> None:
        with self._lock:
            if self._process is not None:
                os.killpg(self._process.pid, signal.SIGKILL)  # with any ptxas that it started
                self._process.wait()
                self._process = None


class Pool:
    """Workers that threads borrow, one thread at a time each."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()  # the last one used is the one already started
        for worker in self._workers:
            self._idle.put(worker)

    def __len__(self) -> int:
        return len(self._workers)

    @contextmanager
    def borrow(self) -> Iterator[Worker]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def serve(descriptor: int, parent: int) -> None:
    """A worker's life."""
    threading.Thread(target=_outlive_no_one, args=(parent,), daemon=True).start()
    connection = Connection(descriptor)
    connection.send("ready")
    while True:
        request = connection.recv_bytes()
        try:
            function, arguments = pickle.loads(request)  # imports a user's template, which may fail
            connection.send(function(*arguments))
        except Failure as failure:
            connection.send(failure)
        except Exception as error:
            status, detail = _status_of(error), f"{type(error).__name__}: {str(error).strip()[-300:]}"
            connection.send(Failure(status, detail, harmless=status != Status.OUT_OF_MEMORY and _cuda_works()))


def _cuda_works() -> bool:
    """An illegal access breaks it for the rest of the process."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _outlive_no_one(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)


def _status_of(error: Exception) -> Status:
    if isinstance(error, OutOfResources):
        return Status.SHARED_MEMORY
    if isinstance(error, CompilationError | PTXASError):
        return Status.COMPILE_ERROR
    return Status.OUT_OF_MEMORY if isinstance(error, torch.OutOfMemoryError | CapacityError) else Status.RUN_ERROR
