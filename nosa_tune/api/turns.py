"""How calls, threads and streams take turns with one cache."""

import inspect
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from nosa_tune.errors import InputError

PATIENCE_SECONDS = 2.0  # for another thread to ask its stream for the next token
Item = TypeVar("Item")


class _Paused(NamedTuple):
    stream: Generator[Any, None, None]
    thread: int
    since: float

    def is_left(self) -> bool:
        """Whether its reader has gone on to something else, or has stayed away for too long."""
        return (
            self.thread == threading.get_ident() or time.monotonic() > self.since + PATIENCE_SECONDS
        )


class Turns:
    """A stream holds no lock between its tokens, since its reader may never come back.

    The next call ends it.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._busy = False
        self._paused: _Paused | None = None

    @contextmanager
    def call(self, stream: object = None) -> Iterator[None]:
        """Waits for the cache, and ends any other stream that has been left."""
        while True:
            with self._lock:
                if self._busy:
                    raise InputError("the cache cannot be used from within a call that is using it")
                paused = self._paused
                if paused is None or paused.stream is stream or paused.is_left():
                    self._busy = True
                    self._paused = None
                    try:
                        if paused and paused.stream is not stream:
                            paused.stream.close()
                        yield
                    finally:
                        self._busy = False
                    return
            time.sleep(0.01)

    def stream(self, items: Generator[Item, None, None]) -> Generator[Item, None, None]:
        """Passes the items on, and takes a turn for each."""
        try:
            while True:
                with self.call(items):
                    if inspect.getgeneratorstate(items) == inspect.GEN_CLOSED:
                        raise InputError("this stream was ended when another call used its cache")
                    item = next(items, None)
                    if item is None:
                        return
                    self._paused = _Paused(items, threading.get_ident(), time.monotonic())
                yield item
        finally:
            if inspect.getgeneratorstate(items) == inspect.GEN_SUSPENDED:
                with self._lock:
                    items.close()
                    if self._paused and self._paused.stream is items:
                        self._paused = None
