"""Triton's interpreter, which stands in for a GPU on the CPU."""

from dataclasses import replace


def skip_overflow_checks() -> None:
    """It works out whether each integer operation overflows, at a third of its time, and then never
    says.
    """
    from triton.runtime.interpreter import interpreter_builder

    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
