"""Files in the safetensors format that carry checksums, in a last tensor.

They are written here, a tensor at a time, because the library needs all tensors in memory and a
file with a name.
"""

import json
import struct
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from xxhash import xxh3_64_digest

from nosa_tune.utils import host

# [1 + tensors, 8] bytes: the header's XXH3, and then each tensor's in the order of their names
CHECKSUMS = "checksums"
MOST_HEADER_BYTES = 100_000_000  # the library's limit
_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}


class Damaged(Exception):
    """The file is not what was written."""


class Lazy(NamedTuple):
    """A tensor whose contents are fetched only when it is written."""

    like: Tensor  # for its shape and dtype
    contents: Callable[[], Tensor]  # on the host


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.flatten().view(torch.uint8).numpy().data


def write_tensors(file: BinaryIO, tensors: Mapping[str, Lazy], metadata: Mapping[str, str]) -> None:
    # The widest types come first, which keeps each tensor aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].like.itemsize)
    likes = {name: tensors[name].like for name in names}
    likes[CHECKSUMS] = torch.empty(1 + len(names), 8, dtype=torch.uint8)
    header = _make_header(likes, metadata)
    file.write(struct.pack("<Q", len(header)) + header)

    checksums = {}
    for name in names:
        data = _bytes(tensors[name].contents())
        file.write(data)
        checksums[name] = xxh3_64_digest(data)
    file.write(xxh3_64_digest(header) + b"".join(checksums[name] for name in sorted(checksums)))


def _make_header(likes: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for name, like in likes.items():
        if like.dtype not in _DTYPES:
            raise OSError(0, f"safetensors cannot hold {name}, which is in {like.dtype}")
        end = start + like.nbytes
        entries[name] = {
            "dtype": _DTYPES[like.dtype],
            "shape": list(like.shape),
            "data_offsets": [start, end],
        }
        start = end

    try:
        header = json.dumps(entries, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise OSError(0, "its notes are not UTF-8 text") from error
    header += b" " * (-len(header) % 8)
    if len(header) > MOST_HEADER_BYTES:
        raise OSError(0, f"its notes take more than {MOST_HEADER_BYTES:,} bytes")
    return header


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return file.read(size if size <= MOST_HEADER_BYTES else 0)


def read_metadata(path: Path) -> dict[str, str]:
    """Reads the header's notes alone, and so cannot check them."""
    try:
        return dict(json.loads(_read_header(path)).get("__metadata__") or {})
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(error) from error


def read_tensors(path: Path, *, needs_checksums: bool) -> dict[str, Tensor]:
    """Maps the file's tensors into memory, and compares their checksums."""
    try:
        tensors = load_file(path)
    except (SafetensorError, RuntimeError) as error:
        raise Damaged(error) from error
    stored = tensors.pop(CHECKSUMS, None)
    if stored is None:
        if needs_checksums:
            raise Damaged("it has no checksums")
        return tensors
    parts = [_read_header(path), *(_bytes(tensors[name]) for name in sorted(tensors))]
    with ThreadPoolExecutor(host.cores()) as threads:
        computed = b"".join(threads.map(xxh3_64_digest, parts))
    if computed != _bytes(stored).tobytes():
        raise Damaged("its checksums differ")
    return tensors
