"""The tensors among a call's arguments, and what their contents say before any config runs."""

import bisect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nosa_tune.search.core.checking import tensors_in

LOWEST_ADDRESS = 1 << 40  # sizes and offsets lie below it
LARGEST_TABLE = 1 << 20  # of addresses


def writable(tensor: Tensor) -> Tensor:
    """The same memory, without the repeats of an expanded dimension, and unseen by autograd."""
    return tensor.data[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def is_blank(tensor: Tensor) -> bool:
    """Whether it is all zeros, or holds a NaN or an infinity. Right and wrong code make much the same of those."""
    if not tensor.numel():
        return False
    if tensor.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        return not 0 < torch.linalg.vector_norm(tensor.detach(), torch.inf).item() < torch.inf
    return not tensor.detach().unsqueeze(-1).view(torch.uint8).any()


def holds_addresses(arguments: Mapping[str, Any]) -> bool:
    """Whether some argument points into this process's memory, as a grouped product's do. No worker can follow it."""
    tables = [[value] for value in arguments.values() if type(value) is int]
    for _, tensor in tensors_in(arguments):
        if tensor.dtype in (torch.int64, torch.uint64) and tensor.numel() <= LARGEST_TABLE:
            tables.append([value for value in tensor.flatten().tolist() if value])
    if not (tables := [table for table in tables if table and min(table) >= LOWEST_ADDRESS]):
        return False
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    edges = [int(edge, 16) for line in lines for edge in line.split()[0].split("-")]
    return any(all(bisect.bisect(edges, address) % 2 for address in table) for table in tables)
