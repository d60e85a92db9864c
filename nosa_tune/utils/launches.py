"""Standing in for Triton's launches."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

from triton.runtime import JITFunction


@contextmanager
def intercepting(handler: Callable[..., Any]) -> Iterator[None]:
    """Sends this thread's launches to a handler, and runs none of them.

    It is called as `handler(compile_kernel, kernel, *arguments, **options)`.
    """
    thread = threading.get_ident()
    run = JITFunction.run

    def intercept(kernel: JITFunction, *arguments: Any, **options: Any) -> Any:
        if threading.get_ident() != thread:
            return run(kernel, *arguments, **options)
        compile_kernel = partial(run, kernel, *arguments, **options | {"warmup": True})
        return handler(compile_kernel, kernel, *arguments, **options)

    with mock.patch.object(JITFunction, "run", intercept):
        yield
