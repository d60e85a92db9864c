"""Saved caches: safetensors, with a format version and with the weights and settings that they belong to."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nosa_tune.db.documents import replacing
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.layout import BLOCK_TOKENS, STRIDE_TOKENS, blocks_for, windows_seen
from nosa_tune.kernel_templates.workload import dtype_name
from nosa_tune.runtime.contents import Contents
from nosa_tune.runtime.engine import Engine
from nosa_tune.runtime.memory import computing_on
from nosa_tune.runtime.storage import Storage, with_room

FORMAT = 1
HEADER = "nosa_tune_cache"  # in the metadata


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
    return torch.tensor([engine.shape.rope.attention_factor, *engine.shape.rope.frequencies])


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
    with replacing(path) as draft:
        lengths = {str(sequence): length for sequence, length in enumerate(storage.lengths)}
        tensors = {
            name: _cleaned(name, part, lengths[name.partition(".")[0]], selects=selects)
            for name, part in _parts(storage)
        }
        tensors |= {f"{sequence}.ids": torch.tensor(ids) for sequence, ids in enumerate(contents.ids)}
        tensors |= {"rope": _rope(engine)} | ({} if contents.logits is None else {"logits": contents.logits.cpu()})
        header = {"format": FORMAT, "read": storage.lengths, "settings": _settings(engine)}
        try:
            save_file(tensors, draft, {**notes, HEADER: json.dumps(header)})
        except SafetensorError as error:
            raise InputError(f"cannot write {path}: {error}") from error


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            if HEADER not in (file.metadata() or {}):
                raise InputError(f"{path} is not a saved cache")
            yield file
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read the cache {path}: {error}") from error
    except (SafetensorError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"the cache {path} is truncated or damaged: {error}") from error


def read_notes(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        return {name: text for name, text in file.metadata().items() if name != HEADER}


def read_cache(path: Path, engine: Engine) -> Contents:
    with _opened(path) as file, computing_on(engine.device):
        header = json.loads(file.metadata()[HEADER])
        if header["format"] > FORMAT:
            raise InputError(f"the cache {path} has format {header['format']}, from a newer nosa-tune")
        for name, ours in _settings(engine).items():
            if (theirs := header["settings"].get(name)) != ours:
                raise InputError(f"the cache {path} differs from this model in its {name}: {theirs}, not {ours}")
        if not torch.allclose(file.get_tensor("rope"), _rope(engine), rtol=1e-5, atol=0):
            raise InputError(f"the cache {path} differs from this model in its RoPE settings, such as rope_theta")

        ids = [file.get_tensor(f"{sequence}.ids").long().numpy().copy() for sequence in range(len(header["read"]))]
        for one, read in zip(ids, header["read"], strict=True):
            if one.ndim != 1 or read not in range(len(one) + 1) or ((one < 0) | (one >= engine.shape.vocab)).any():
                raise ValueError("its tokens do not fit its lengths or the vocabulary")
        storage = engine.new_storage([with_room(len(one)) for one in ids])
        storage.lengths = list(map(int, header["read"]))
        parts = dict(_parts(storage))
        if "logits" in file.keys():  # noqa: SIM118 (it is no mapping)
            parts["logits"] = torch.empty(len(ids), engine.shape.vocab, device=engine.device)
        for name, part in parts.items():
            if (stored := file.get_tensor(name)).shape != part.shape:
                raise ValueError(f"{name} has shape {list(stored.shape)}")
            part.copy_(stored)
        return Contents(ids, storage, parts.get("logits"))
