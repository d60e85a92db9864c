"""Sizes that are close enough to share a winner."""


def bucket(size: int) -> int:
    """The smallest of 1, 2, 3, 4, 6, 8, 12, 16, 24, ... that is at least `size`."""
    power_above = 1 << (size - 1).bit_length()
    halfway = power_above * 3 // 4
    return halfway if size <= halfway else power_above


def bucket_below(size: int) -> int:
    """The largest bucket that is at most `size`."""
    power_below = 1 << (size.bit_length() - 1)
    halfway = power_below * 3 // 2
    return halfway if size >= halfway else power_below
