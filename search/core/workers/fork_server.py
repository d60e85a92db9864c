"""Where workers come from.

Importing PyTorch and hashing Triton take seconds, so one process does both and forks.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import IO

IN_A_WORKER = "NOSA_TUNE_WORKER"  # set in its environment, so that it starts no search of its own


class ForkServer:
    """Starts with its first worker, and never touches CUDA, which would not survive a fork."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.users: set[object] = set()
        self._environment = environment
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._requests: socket.socket

    def fork(self, log: IO[bytes]) -> Connection:
        """Returns the connection to a new worker, whose first message is its process id."""
        ours, theirs = Pipe()
        with self._lock, theirs:
            if self.users:  # otherwise the connection just ends
                if self._process is None or self._process.poll() is not None:
                    self._start(log)
                socket.send_fds(self._requests, [b"."], [theirs.fileno(), log.fileno()])
        return ours

    def leave(self, user: object) -> None:
        """The last user to leave ends it."""
        with self._lock:
            self.users.discard(user)
            if self._process is not None and not self.users:
                self._process.kill()
                self._process.wait()
                self._requests.close()

    def _start(self, log: IO[bytes]) -> None:
        if self._process is not None:
            self._requests.close()
        self._requests, theirs = socket.socketpair()
        path = list(map(str, sys.path))
        code = (
            f"import sys; sys.path = {path!r}; import {__package__}.worker as w; w.main(*map(int, "
            "sys.argv[1:]))"
        )
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", code, str(theirs.fileno()), str(os.getpid())],
                env={**os.environ, **self._environment, IN_A_WORKER: "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C goes to the coordinator alone
            )


def fork_on_request(descriptor: int, parent: int, serve: Callable[[Connection], None]) -> None:
    """Runs the server: forks a worker for each request, which then calls `serve`."""
    _end_with(parent)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which leaves no zombies
    requests = socket.socket(fileno=descriptor)
    server = os.getpid()
    while True:
        _, descriptors, _, _ = socket.recv_fds(requests, 1, 2)
        if not descriptors:
            return
        connection, log = descriptors
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setsid()
            os.dup2(log, 1)
            os.dup2(log, 2)
            _end_with(server)
            serve(Connection(connection))
        os.close(connection)
        os.close(log)


def _end_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
