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
    """Inside, this thread's launches call `handler(compile_kernel, kernel, *arguments, **options)`
    and run nothing.
    """
    thread = threading.get_ident()
    run = JITFunction.run

    def intercept(kernel: JITFunction, *arguments: Any, **options: Any) -> Any:
        if threading.get_ident() != thread:
            return run(kernel, *arguments, **options)
        return handler(
            partial(run, kernel, *arguments, **options | {"warmup": True}),
            kernel,
            *arguments,
            **options,
        )

    with mock.patch.object(JITFunction, "run", intercept):
        yield
