"""The device that kernels are tuned for."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from nosa_tune.errors import CapacityError, InputError

MOST_REGISTERS = 65536  # of one multiprocessor
MOST_PROGRAMS = 32  # on one multiprocessor
THREAD_REGISTERS = 255  # the most that one thread can have
RESERVED_SHARED = 1024  # bytes of shared memory beside each program's own
# The bytes of shared memory that one program may use, by architecture. 0 is the interpreter.
SHARED_MEMORY = {0: 1 << 30, 80: 166_912, 87: 166_912, 90: 232_448, 100: 232_448, 103: 232_448}
OTHER_SHARED_MEMORY = 101_376


def allotted_registers(warps: int, registers: float) -> int:
    """The registers that a program takes. Each thread's are rounded up to a multiple of 8."""
    return 32 * warps * 8 * math.ceil(registers / 8)


@dataclass(frozen=True)
class Gpu:
    """The device that a measurement or a plan belongs to. `CPU` stands for Triton's interpreter."""

    name: str
    arch: int  # the compute capability, as in sm_90; 0 for the CPU

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type != "cuda":
            return CPU
        properties = torch.cuda.get_device_properties(device)
        return cls(properties.name, properties.major * 10 + properties.minor)

    @property
    def shared_memory(self) -> int:
        """The bytes that one program may use."""
        return SHARED_MEMORY.get(self.arch, OTHER_SHARED_MEMORY)

    def resident_programs(self, warps: int, registers: float, shared: float) -> int:
        """How many such programs a multiprocessor holds at once."""
        by_shared = int((self.shared_memory + RESERVED_SHARED) / (shared + RESERVED_SHARED))
        most_warps = 64 if self.arch in (80, 90, 100, 103) else 48
        by_warps = most_warps // warps
        by_registers = MOST_REGISTERS // allotted_registers(warps, registers)
        return min(by_registers, by_shared, by_warps, MOST_PROGRAMS)


CPU = Gpu("cpu", 0)
HOPPER = 90


def parse_device(name: torch.device | str | int | None) -> torch.device:
    """Checks a device's name. The default is the current GPU, or the CPU if there is none."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"the device must be cpu, cuda or cuda:N, not {name!r}")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"there is no device {device}: PyTorch sees {torch.cuda.device_count()} GPUs"
        )
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise InputError(
            f"{torch.cuda.get_device_name(device)} is too old: the kernels need sm_80 or later"
        )
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.device("cuda", index)


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """Makes `device` current, undoes the caller's modes, and reports running out of memory."""
    try:
        with (
            # Or a cache made inside that mode could not be written outside it.
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.cuda.device(device if device.type == "cuda" else -1),
        ):
            yield
    except torch.OutOfMemoryError as error:
        raise CapacityError(
            "the GPU ran out of memory; use fewer or shorter sequences, or offload"
        ) from error
