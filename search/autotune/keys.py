"""The entries of a stored key that are not a kernel's arguments.

No argument can have such a name.
"""

from nosa_tune.db.records import Record

DTYPES = "(dtypes)"  # of every tensor. Only a user's kernel has it.
PROGRAMS = "(programs)"  # the grid's size, rounded up. Only a plain launch has it.
UNIT_STRIDES = "(unit strides)"  # which tell one layout from another
BITS = "(bits)"  # "equal" in a deterministic mode
# The constants that a file has declared, so that winners with and without it are both kept.
SPACE = "(space)"
GRID = "(grid)"  # among a call's exact sizes


def is_autotuned(record: Record) -> bool:
    """Whether it is of a user's kernel, and not of a template."""
    return DTYPES in record.workload
