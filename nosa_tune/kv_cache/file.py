"""Saved caches: safetensors, with a format version and the settings that they belong to."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.cache.view import (
    BLOCK_TOKENS,
    STRIDE_TOKENS,
    WINDOW_TOKENS,
    WINDOWS_PER_BLOCK,
)
from nosa_tune.kv_cache.contents import Contents
from nosa_tune.kv_cache.storage import Part, Storage, with_room
from nosa_tune.utils.drafts import replacing
from nosa_tune.utils.tensor_file import Damaged, Lazy, read_metadata, read_tensors, write_tensors

FORMAT = 2  # the first has no checksums
_SUMMARIES = "windows", "importance"
_NAMES_IN_FILE = {"key_scales": "units"}
HEADER = "nosa_tune_cache"  # in the metadata
# The setting that can differ by a device's rounding alone, so it refuses nothing.
RULE_BEHAVIOUR = "rule's behaviour"
# The settings that are arguments of `load`.
_OPTIONS = ("method", "budget", "threshold", "dtype", "quantization", "attention_bits")


class Owner(NamedTuple):
    """What a cache depends on in its model."""

    settings: dict[str, Any]
    rope: Tensor  # the factor and the frequencies
    vocab: int
    has_windows: bool
    # Whether its prefill lets later tokens have a say in the keys of earlier ones.
    looks_ahead: bool


def _parts(storage: Storage) -> Iterator[tuple[str, Part, int, Tensor]]:
    """Yields each sequence's tensors in each layer: name in a file, kind, length, and view."""
    for sequence, length in enumerate(storage.lengths):
        if not length:
            continue
        for name, layers in storage.held_by(sequence).items():
            part = storage.layout.parts[name]
            for layer, tensor in enumerate(layers):
                yield f"{sequence}.{layer}.{_NAMES_IN_FILE.get(name, name)}", part, length, tensor


def _cleaned(part: Part, length: int, tensor: Tensor) -> Tensor:
    """Copies to the host, with zeros past the sequence's end, where forgotten text may lie."""
    tensor = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    used = length % BLOCK_TOKENS
    if part.per == "block" and used:
        last = tensor[-1:] if part.token_axis is None else tensor[-1].movedim(part.token_axis, 0)
        last[len(last) * used // BLOCK_TOKENS :] = 0
    return tensor


def _from_format_1(stored: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yields format 1's tensors in today's form.

    It kept a window with its first token, importance by block, and InfiniGen's tensors for all
    layers at once.
    """
    for name, tensor in stored.items():
        match name.split("."):
            case [sequence, "block" | "sequence" as per, _]:
                kind = "summaries" if per == "block" else "channels"
                yield from (
                    (f"{sequence}.{layer}.{kind}", of_layer)
                    for layer, of_layer in enumerate(tensor)
                )
            case [_, _, "windows"]:
                yield name, tensor.roll(1, 0).unflatten(0, (-1, WINDOWS_PER_BLOCK)).transpose(1, 2)
            case [sequence, layer, "importance"]:
                # [kv_heads, tokens]
                bias = stored[f"{sequence}.{layer}.bias"].transpose(0, 1).flatten(1)
                bias = F.pad(bias, (STRIDE_TOKENS, 0), value=-torch.inf)
                means = bias.unfold(1, WINDOW_TOKENS, STRIDE_TOKENS).mean(2)
                yield name, means.unflatten(1, (-1, WINDOWS_PER_BLOCK)).transpose(0, 1)
            case _:
                yield name, tensor


def write_cache(path: Path, contents: Contents, owner: Owner, notes: Mapping[str, str]) -> None:
    storage = contents.storage
    if not all(isinstance(text, str) for pair in notes.items() for text in pair):
        raise InputError("notes must map strings to strings")
    if HEADER in notes:
        raise InputError(f"a note cannot be named {HEADER}")
    small = {f"{sequence}.ids": torch.tensor(ids) for sequence, ids in enumerate(contents.ids)}
    small["rope"] = owner.rope
    if contents.logits is not None:
        small["logits"] = contents.logits
    if owner.looks_ahead:
        for sequence in range(len(contents.ids)):
            edges = [(read.start, read.stop) for read in contents.joint_reads.get(sequence, [])]
            # The first pair keeps the tensor from being empty.
            small[f"{sequence}.joint_reads"] = torch.tensor([(0, 0), *edges])
    tensors = {name: Lazy(tensor, tensor.cpu) for name, tensor in small.items()}
    for name, part, length, tensor in _parts(storage):
        if owner.has_windows or not name.endswith(_SUMMARIES):
            tensors[name] = Lazy(tensor, partial(_cleaned, part, length, tensor))
    header = {"format": FORMAT, "read": storage.lengths, "settings": owner.settings}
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
        super().__init__(
            f"the cache {path} is truncated or damaged ({cause}); delete it, and make it again"
        )


def read_header(path: Path) -> Header:
    """Reads the header alone. It comes first, so even a truncated file has it."""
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
            return msgspec.convert(
                [fields["format"], fields["read"], fields["settings"], notes], Header
            )
    except (LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise DamagedCache(path, error) from error
    raise InputError(f"the cache {path} has format {fields['format']}, from a newer nosa-tune")


def read_cache(path: Path, owner: Owner, new_storage: Callable[[list[int]], Storage]) -> Contents:
    header = read_header(path)
    try:
        stored = read_tensors(path, needs_checksums=header.format > 1)
        _check_settings(header, owner, path)
        if header.format == 1:
            stored = dict(_from_format_1(stored))
        return _contents(stored, header, owner, new_storage, path)
    except (InputError, torch.OutOfMemoryError):
        raise
    except (Damaged, LookupError, ValueError, RuntimeError) as error:
        raise DamagedCache(path, error) from error


def _check_settings(header: Header, owner: Owner, path: Path) -> None:
    not_in_format_1 = {"attention_bits": 16, "dense_len": owner.settings["dense_len"]}
    saved = not_in_format_1 | header.settings
    for name, ours in owner.settings.items():
        theirs = saved.get(name)
        if theirs == ours or name == RULE_BEHAVIOUR:
            continue
        message = f"the cache {path} differs from this model in its {name}: {theirs}, not {ours}"
        if name in _OPTIONS and theirs:
            flag = name.replace("_", "-")
            message += f"; load the model with {name}={json.dumps(theirs)}, or --{flag} {theirs}"
        raise InputError(message)


def _contents(
    stored: dict[str, Tensor],
    header: Header,
    owner: Owner,
    new_storage: Callable[[list[int]], Storage],
    path: Path,
) -> Contents:
    ids = [stored[f"{sequence}.ids"].long().numpy().copy() for sequence in range(len(header.read))]
    for tokens, read in zip(ids, header.read, strict=True):
        are_known = ((tokens >= 0) & (tokens < owner.vocab)).all()
        if tokens.ndim != 1 or read not in range(len(tokens) + 1) or not are_known:
            raise ValueError("its tokens do not fit its lengths or the vocabulary")
    storage = new_storage([with_room(len(tokens)) for tokens in ids])
    # Keys from an earlier release may have the wrong ones of longrope's factors, or come from
    # before MiniCPM's rule. Or a user's rule has changed. Then the tokens are read again.
    other_rule = any(
        header.settings.get(name) != owner.settings[name] for name in ("dense_len", RULE_BEHAVIOUR)
    )
    if other_rule or (header.format == 1 and storage.layout.short_length):
        return Contents(ids, storage)
    rope = owner.rope
    if stored["rope"].shape != rope.shape or not torch.allclose(
        stored["rope"], rope, rtol=1e-5, atol=0
    ):
        raise InputError(
            f"the cache {path} differs from this model in its RoPE settings, such as rope_theta"
        )
    storage.lengths = header.read
    parts = {
        name: tensor
        for name, *_, tensor in _parts(storage)
        if owner.has_windows or not name.endswith(_SUMMARIES)
    }
    if "logits" in stored:
        parts["logits"] = torch.empty(len(ids), owner.vocab, device=storage.device)
    for name, part in parts.items():
        if stored[name].shape != part.shape:
            raise ValueError(f"{name} has shape {list(stored[name].shape)}")
        part.copy_(stored[name])
    joint_reads = _joint_reads(stored, header.read) if owner.looks_ahead else {}
    return Contents(ids, storage, parts.get("logits"), joint_reads=joint_reads)


def _joint_reads(stored: dict[str, Tensor], lengths: list[int]) -> dict[int, list[range]]:
    """Reads `Contents.joint_reads`. If a file lacks them, all may have been read together."""
    reads = {}
    for sequence, length in enumerate(lengths):
        edges = stored.get(f"{sequence}.joint_reads", torch.tensor([(0, length)]))
        reads[sequence] = [
            range(start, stop) for start, stop in edges.long().view(-1, 2).tolist() if start < stop
        ]
    return reads
