"""A copy of a call's arguments in a file, which workers read.

The caller's own memory is never written.
"""

import fcntl
import io
import math
import os
import pickle
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from nosa_tune.errors import SearchError
from nosa_tune.search.autotune.arguments import span_of
from nosa_tune.search.autotune.replay.pickling import KernelPickler

# A kernel gets bare pointers, and may reach this far outside a view into its storage.
MARGIN = 64 << 20
GUARD = 4096  # bytes on each side of a region, which show a write out of bounds
ALIGNMENT = 256
CHUNK = 64 << 20


class Region(NamedTuple):
    """The part of one storage that the call's tensors lie in."""

    in_file: int
    size: int
    lead: int  # the bytes before it in a worker: the guard, and what keeps its alignment
    place: str  # "cuda", "pinned" or "cpu"


class View(NamedTuple):
    region: int
    offset: int  # in bytes, from the start of the lead
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Snapshot:
    path: str
    token: str  # a path is used again
    regions: tuple[Region, ...]
    views: tuple[View, ...]
    parts: tuple[tuple[int, int], ...]  # where each pickle starts in the file, and its size

    def buffers(self, device: torch.device) -> list[Tensor]:
        """Loads each region between its guards. On the `meta` device nothing is read."""
        if device.type != "meta":
            with Path(self.path).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)  # waits until the regions are written
        buffers: list[Tensor] = []
        for region in self.regions:
            on_host = device.type == "cuda" and region.place != "cuda"
            where: dict[str, Any] = (
                {"pin_memory": region.place == "pinned"} if on_host else {"device": device}
            )
            # A small float. Were all alike, copying one over another would not show.
            guard = 1 + len(buffers) % 56
            buffers.append(
                torch.full([region.lead + region.size + GUARD], guard, dtype=torch.uint8, **where)
            )
            if device.type != "meta":
                held = torch.from_file(
                    self.path, shared=False, size=region.in_file + region.size, dtype=torch.uint8
                )
                buffers[-1][region.lead : -GUARD] = held[region.in_file :]
        return buffers

    def tensors(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        """Makes the call's tensors. Those that shared memory in the call do so here."""
        tensors = []
        for view in self.views:
            buffer = buffers[view.region]
            offset = view.offset // view.dtype.itemsize
            tensor = buffer.new_empty(0, dtype=view.dtype)
            tensors.append(tensor.set_(buffer.untyped_storage(), offset, view.shape, view.strides))
        return tensors

    def part(self, index: int, tensors: Sequence[Tensor]) -> Any:
        with Path(self.path).open("rb") as file:
            start, size = self.parts[index]
            pickled = os.pread(file.fileno(), size, start)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> Tensor:
                return tensors[index]

        return Unpickler(io.BytesIO(pickled)).load()


@contextmanager
def snapshot_of(*parts: Any, most_added: float = math.inf) -> Iterator[Snapshot]:
    """Pickles the parts, each of which can be loaded without the others.

    The file has no name, so that not even `kill -9` leaves it behind. Compilers need no tensor's
    contents, so those are written while they work. The later parts may add `most_added` bytes of
    storage to the first's.
    """
    found: dict[int, Tensor] = {}

    class Pickler(KernelPickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, Tensor):
                return None
            found.setdefault(id(value), value)
            return list(found).index(id(value))

    with tempfile.TemporaryFile() as file, ThreadPoolExecutor(1) as thread:
        with _copying():
            places = []
            sizes = []
            for part in parts:
                start = file.tell()
                Pickler(file).dump(part)
                places.append((start, file.tell() - start))
                storages = [tensor.untyped_storage() for tensor in found.values()]
                sizes.append(
                    sum({storage.data_ptr(): len(storage) for storage in storages}.values())
                )
            if sizes[-1] - sizes[0] > most_added:
                raise ValueError("its functions hold large tensors")
            regions, views, contents = _lay_out(list(found.values()), file.tell())
            file.flush()
            fcntl.flock(file, fcntl.LOCK_EX)
        writing = thread.submit(_write, contents, file)
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        try:
            yield Snapshot(path, uuid.uuid4().hex, regions, views, tuple(places))
        finally:
            with _copying():
                writing.result()


def copied_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(region.size for region in _lay_out(list(tensors), 0)[0])


@contextmanager
def _copying() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # pickling runs the user's code, which can raise anything
        raise SearchError(f"the call cannot be copied to another process: {error}") from error


def _write(contents: list[Tensor], file: IO[bytes]) -> None:
    try:
        # Once, since new memory faults page by page.
        staged = torch.empty(CHUNK, dtype=torch.uint8, device="cpu")
        for region in contents:
            for chunk in region.split(CHUNK):
                file.write(staged[: len(chunk)].copy_(chunk).numpy().data)
        file.flush()
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)


def _lay_out(
    tensors: list[Tensor], in_file: int
) -> tuple[tuple[Region, ...], tuple[View, ...], list[Tensor]]:
    """Returns the regions, each tensor's view of one, and each region's bytes."""
    sharing: dict[tuple[torch.device, int], list[int]] = {}
    for index, tensor in enumerate(tensors):
        sharing.setdefault((tensor.device, tensor.untyped_storage().data_ptr()), []).append(index)
    regions: list[Region] = []
    views: dict[int, View] = {}
    contents: list[Tensor] = []
    for (device, address), indices in sharing.items():
        first = tensors[indices[0]]
        spans = {index: span_of(tensors[index]) for index in indices}
        storage = max((tensors[index].untyped_storage() for index in indices), key=len)
        start = min(max(min(low for low, _ in spans.values()) - MARGIN, 0), len(storage))
        stop = min(max(high for _, high in spans.values()) + MARGIN, len(storage))
        place = "cuda" if first.is_cuda else "cpu"
        if place == "cpu" and torch.cuda.is_initialized() and first.is_pinned():
            place = "pinned"
        region = Region(in_file, stop - start, GUARD + (address + start) % ALIGNMENT, place)
        contents.append(torch.empty(0, dtype=torch.uint8, device=device).set_(storage)[start:stop])
        for index, (low, _) in spans.items():
            viewed = tensors[index]
            views[index] = View(
                len(regions),
                region.lead + low - start,
                viewed.dtype,
                tuple(viewed.shape),
                viewed.stride(),
            )
        regions.append(region)
        in_file += region.size
    return tuple(regions), tuple(views[index] for index in range(len(tensors))), contents
