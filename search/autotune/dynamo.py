"""Keeping `torch.compile` out of the tuner."""

import sys
from collections.abc import Callable
from typing import Any


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """A program that has not imported the compiler is spared the seconds that it would take."""
    return (
        sys.modules["torch"].compiler.disable(function)
        if "torch._dynamo" in sys.modules
        else function
    )
