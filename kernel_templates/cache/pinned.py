"""Pinned host memory of an exact size.

PyTorch's own allocator rounds up to a power of two and never gives back.
"""

import math
import mmap
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from nosa_tune.errors import CapacityError

# cudaHostRegister's flags: every GPU, and their kernels, may use the memory.
_PORTABLE_AND_MAPPED = 3
_pinned_sizes: dict[int, int] = {}


def pinned_bytes() -> int:
    """The host memory that this process has pinned through `host_empty` and not yet freed."""
    return sum(_pinned_sizes.values())


def host_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A host tensor that `device` can read and write.

    It is unpinned and freed with its last view.
    """
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cuda":
        return torch.empty(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    array = np.frombuffer(memory, np.uint8)
    # Zeroing faults the pages in on all cores. The driver would do that on one.
    tensor = torch.from_numpy(array).zero_()
    with torch.cuda.device(device):
        error = torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), size, _PORTABLE_AND_MAPPED)
        if int(error):
            # The next launch reports the error, which clears it; let that be ours.
            with suppress(RuntimeError):
                torch.ones(1, device=device)
            raise CapacityError(f"the driver refused to pin {size / 2**30:.1f} GiB of host memory")
    _pinned_sizes[tensor.data_ptr()] = size
    weakref.finalize(array, _unpin, tensor.data_ptr(), device, memory).atexit = False
    return tensor.view(dtype).view(shape)


def _unpin(address: int, device: torch.device, memory: mmap.mmap) -> None:
    """Taking `memory` keeps it mapped until the GPU has let go of it."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)
    del _pinned_sizes[address]
