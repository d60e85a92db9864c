"""Sizes that are close enough to share a winner."""


def bucket(size: int) -> int:
    """The smallest of 1, 2, 3, 4, 6, 8, 12, 16, 24, ... that is at least `size`."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


def bucket_below(size: int) -> int:
    """The largest bucket that is at most `size`."""
    power = 1 << size.bit_length() - 1
    return power * 3 // 2 if size >= power * 3 // 2 else power
