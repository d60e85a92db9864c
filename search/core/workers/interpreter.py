"""Triton's interpreter, which stands in for a GPU on the CPU."""

from dataclasses import replace


def skip_overflow_checks() -> None:
    """Stops its search for integer overflows, which takes a third of its time and reports none."""
    from triton.runtime.interpreter import interpreter_builder

    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
