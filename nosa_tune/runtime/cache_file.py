"""Saved caches: safetensors, with a format version and with the weights and settings that they belong to."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from nosa_tune.basics.drafts import replacing
from nosa_tune.basics.tensor_file import Damaged, Lazy, read_metadata, read_tensors, write_tensors
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.layout import BLOCK_TOKENS, STRIDE_TOKENS, blocks_for, windows_seen
from nosa_tune.kernel_templates.workload import dtype_name
from nosa_tune.runtime.contents import Contents
from nosa_tune.runtime.engine import Engine
from nosa_tune.runtime.memory import computing_on
from nosa_tune.runtime.storage import Storage, with_room

FORMAT = 2  # the first had no checksums
HEADER = "nosa_tune_cache"  # in the metadata
_OPTIONS = ("method", "budget", "dtype", "quantization")  # of `load`, among the settings


def _settings(engine: Engine) -> dict[str, Any]:
    """All that a cache depends on, but for RoPE's frequencies. Offload has no say."""
    shape, method = engine.shape, engine.method
    return {
        "method": method.name,
        "budget": str(engine.budget) if method.selects else None,
        "dtype": dtype_name(engine.dtype),
        "quantization": shape.quantization or None,
        "rms_norm_eps": shape.eps,
        "muP scaling": [shape.embedding_scale, round(shape.residual_scale, 9)],
        "calibration": method.calibration_digest,
        "weights": engine.weights_digest,
    }


def _rope(engine: Engine) -> Tensor:
    rope = engine.shape.rope
    return torch.tensor([rope.attention_factor, *rope.frequencies, *rope.short_frequencies])


def _parts(storage: Storage) -> Iterator[tuple[str, Tensor]]:
    """Views of the blocks that each sequence has read."""
    for sequence, (first, length) in enumerate(zip(storage.first_blocks, storage.lengths, strict=False)):
        if length:
            blocks = slice(first, first + blocks_for(length))
            for layer, kv in enumerate(storage.layers):
                held = vars(kv.blocks(blocks.start, blocks.stop))
                yield from ((f"{sequence}.{layer}.{name}", tensor) for name, tensor in held.items())
            for nth, (kept, extra) in enumerate(zip(storage.keeps, storage.extras, strict=True)):
                yield f"{sequence}.{kept.per}.extra{nth}", extra[:, blocks if kept.per == "block" else sequence]


def _cleaned(name: str, part: Tensor, length: int, *, selects: bool) -> Tensor:
    """A copy with zeros past the sequence's end, where memory may hold anything, forgotten text included."""
    part, unused = part.to("cpu", copy=True, memory_format=torch.contiguous_format), (length - 1) % BLOCK_TOKENS + 1
    match name.split(".")[1:]:
        case [_, "pages"]:
            part[-1, :, :, unused:] = 0
        case [_, "bias"]:
            part[-1, :, unused:] = 0
        case [_, "windows"]:
            part[windows_seen(length) * selects :] = 0
        case [_, "importance"]:
            part[max(length - STRIDE_TOKENS, 0) // BLOCK_TOKENS * selects :] = 0
        case ["block", _]:
            part[:, -1, :, unused:] = 0
    return part


def write_cache(path: Path, contents: Contents, engine: Engine, notes: Mapping[str, str]) -> None:
    storage, selects = contents.storage, engine.method.selects
    if not all(isinstance(text, str) for pair in notes.items() for text in pair):
        raise InputError("notes must map strings to strings")
    if HEADER in notes:
        raise InputError(f"a note cannot be named {HEADER}")
    small = {f"{sequence}.ids": torch.tensor(ids) for sequence, ids in enumerate(contents.ids)}
    small |= {"rope": _rope(engine)} | ({} if contents.logits is None else {"logits": contents.logits})
    tensors = {name: Lazy(tensor, tensor.cpu) for name, tensor in small.items()}
    for name, part in _parts(storage):
        length = storage.lengths[int(name.partition(".")[0])]
        tensors[name] = Lazy(part, partial(_cleaned, name, part, length, selects=selects))
    header = {"format": FORMAT, "read": storage.lengths, "settings": _settings(engine)}
    with replacing(path, private=True) as draft:
        write_tensors(draft, tensors, {**notes, HEADER: json.dumps(header)})


class Header(NamedTuple):
    format: int
    read: list[int]  # the tokens of each sequence whose keys and values it has
    settings: dict[str, Any]
    notes: dict[str, str]


class DamagedCache(InputError):
    """A file that was a saved cache."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"the cache {path} is truncated or damaged ({cause}); delete it, and make it again")


def read_header(path: Path) -> Header:
    """It comes first in the file, so a truncated one has it too."""
    try:
        notes = read_metadata(path)
    except OSError as error:
        raise InputError(f"cannot read the cache {path}: {error.strerror}") from error
    except Damaged as error:
        raise InputError(f"{path} is not a saved cache, or its start is damaged") from error
    if HEADER not in notes:
        raise InputError(f"{path} is not a saved cache")
    try:
        fields = json.loads(notes.pop(HEADER))
        if fields["format"] <= FORMAT:
            return msgspec.convert([fields["format"], fields["read"], fields["settings"], notes], Header)
    except (LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise DamagedCache(path, error) from error
    raise InputError(f"the cache {path} has format {fields['format']}, from a newer nosa-tune")


def read_cache(path: Path, engine: Engine) -> Contents:
    header = read_header(path)
    try:
        stored = read_tensors(path, needs_checksums=header.format > 1)
        for name, ours in _settings(engine).items():
            if (theirs := header.settings.get(name)) != ours:
                remedy = f'; load the model with {name}="{theirs}", or --{name} {theirs}' * (
                    name in _OPTIONS and bool(theirs)
                )
                raise InputError(
                    f"the cache {path} differs from this model in its {name}: {theirs}, not {ours}{remedy}"
                )
        with computing_on(engine.device):
            return _contents(stored, header, engine, path)
    except InputError:
        raise
    except (Damaged, LookupError, ValueError) as error:
        raise DamagedCache(path, error) from error


def _contents(stored: dict[str, Tensor], header: Header, engine: Engine, path: Path) -> Contents:
    ids = [stored[f"{sequence}.ids"].long().numpy().copy() for sequence in range(len(header.read))]
    for one, read in zip(ids, header.read, strict=True):
        if one.ndim != 1 or read not in range(len(one) + 1) or ((one < 0) | (one >= engine.shape.vocab)).any():
            raise ValueError("its tokens do not fit its lengths or the vocabulary")
    storage = engine.new_storage([with_room(len(one)) for one in ids])
    if header.format == 1 and engine.shape.rope.short_length:  # its keys may have the wrong ones of longrope's factors
        return Contents(ids, storage)
    rope = _rope(engine)
    if stored["rope"].shape != rope.shape or not torch.allclose(stored["rope"], rope, rtol=1e-5, atol=0):
        raise InputError(f"the cache {path} differs from this model in its RoPE settings, such as rope_theta")
    storage.lengths = header.read
    parts = dict(_parts(storage))
    if "logits" in stored:
        parts["logits"] = torch.empty(len(ids), engine.shape.vocab, device=engine.device)
    for name, part in parts.items():
        if stored[name].shape != part.shape:
            raise ValueError(f"{name} has shape {list(stored[name].shape)}")
        part.copy_(stored[name])
    return Contents(ids, storage, parts.get("logits"))
