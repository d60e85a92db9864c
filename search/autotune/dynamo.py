"""Keeping `torch.compile` out of the tuner."""

import sys
from collections.abc import Callable
from typing import Any


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hides a function from the compiler, without importing that if the program has not."""
    return (
        sys.modules["torch"].compiler.disable(function)
        if "torch._dynamo" in sys.modules
        else function
    )
