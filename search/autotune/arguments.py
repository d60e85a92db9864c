"""The tensors among a call's arguments: where they lie, and what their contents say."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nosa_tune.search.core.checking import tensors_in

LOWEST_ADDRESS = 1 << 40  # sizes and offsets lie below it


def span_of(tensor: Tensor) -> tuple[int, int]:
    """Finds where a tensor starts and stops, in bytes of its storage."""
    first = int(tensor.storage_offset())
    last = first + sum(
        max(size - 1, 0) * stride
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return first * tensor.itemsize, (last + 1) * tensor.itemsize


def writable(tensor: Tensor) -> Tensor:
    """Makes a view of the same memory that has each element once, and that autograd cannot see."""
    one_of_each = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    unexpanded = tensor.data[one_of_each]
    start, stop = span_of(unexpanded)
    if unexpanded.nbytes > stop - start:  # its rows overlap, as after `unfold`
        return unexpanded.as_strided([(stop - start) // tensor.itemsize], [1])
    return unexpanded


def is_all_zeros(tensor: Tensor) -> bool:
    return not writable(tensor).unsqueeze(-1).view(torch.uint8).any()


def share_memory(arguments: Iterable[Any]) -> bool:
    storages = [
        value.untyped_storage().data_ptr() for value in arguments if isinstance(value, Tensor)
    ]
    return len(set(storages)) < len(storages)


def holds_addresses(arguments: Mapping[str, Any]) -> bool:
    """Whether some argument points into this process's memory, as a grouped product's do.

    No worker can follow it.
    """
    suspects = [
        numbers for numbers in _wide_integers(arguments) if (numbers >= LOWEST_ADDRESS).any()
    ]
    if not suspects:
        return False
    mappings = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    edges = [int(edge, 16) for mapping in mappings for edge in mapping.split()[0].split("-")]
    sorted_edges = torch.tensor([edge for edge in edges if edge < 1 << 63], device="cpu")
    for numbers in suspects:
        large = numbers[numbers >= LOWEST_ADDRESS].cpu()
        is_mapped = torch.searchsorted(sorted_edges, large, right=True) % 2
        if is_mapped.any():
            return True
    return False


def _wide_integers(arguments: Mapping[str, Any]) -> Iterator[Tensor]:
    for _, tensor in tensors_in(arguments):
        if tensor.dtype in (torch.int64, torch.uint64):
            yield writable(tensor).view(torch.int64)
    for value in arguments.values():
        items = value if isinstance(value, tuple) else (value,)
        numbers = [item for item in items if type(item) is int and 0 <= item < 1 << 63]
        yield torch.tensor(numbers, dtype=torch.int64, device="cpu")
