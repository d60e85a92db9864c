"""What a model's name stands for: a preset, a local folder or a hub id."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from rich.console import Console
from rich.progress import track
from torch import Tensor

from nosa_tune.checkpoint.architecture import Architecture, budget_from
from nosa_tune.checkpoint.files import FORECAST_NAMES, WEIGHT_FILES, read_indexer, read_json, read_weights
from nosa_tune.errors import CheckpointError, InputError
from nosa_tune.kernel_templates.budget import Budget

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.json"))}
RANDOM_NOTE = "random weights: the logits mean nothing"
PathLike = str | os.PathLike[str]
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(frozen=True)
class Source:
    name: str
    indexer: PathLike | None = None
    rope_theta: float | None = None

    def __post_init__(self) -> None:
        if self.rope_theta is not None and not self.rope_theta > 1:
            raise InputError(f"rope_theta must be above 1, not {self.rope_theta}")

    @property
    def is_preset(self) -> bool:
        return self.name.lower() in PRESETS

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(PRESETS[self.name.lower()] if self.is_preset else self.file("config.json"))

    def stop_ids(self) -> list[int]:
        """The tokens that end a generated sequence."""
        path = None if self.is_preset else self.file("generation_config.json")
        ids = (read_json(path) if path and path.exists() else {}).get("eos_token_id")
        ids = self.config.get("eos_token_id") if ids is None else ids
        return [] if ids is None else ids if isinstance(ids, list) else [ids]

    def file(self, name: str) -> Path:
        """One of the checkpoint's files, which may not exist."""
        if self._folder:
            return self._folder / name
        with self._asking_the_hub():
            try:
                return Path(huggingface_hub.hf_hub_download(self.name, name))
            except EntryNotFoundError as error:
                if isinstance(error, LocalEntryNotFoundError):  # the hub was not reached
                    raise
                return Path(self.name, name)

    def describe(self, budget: Budget | None, *, open_weights: bool) -> tuple[Architecture, Budget]:
        """The shape and the budget in force. With `open_weights`, the checkpoint's tensors have a say too."""
        shape = Architecture.from_config(self.config, self.rope_theta)
        names = [*self._indexer[0], *(self._tensors if open_weights and not self.is_preset else ())]
        shape = replace(shape, has_cis=shape.has_cis or any(name.endswith("self_attn.A") for name in names))
        sparse_configs = [found for found in (self.config.get("sparse_config"), self._indexer[1]) if found is not None]
        if not all(isinstance(found, dict) for found in sparse_configs):
            raise CheckpointError("sparse_config must be an object or null")
        stated = Budget.RELEASE
        if sparse_configs or any(name.endswith(FORECAST_NAMES) for name in names):
            stated = budget_from({name: value for found in sparse_configs for name, value in found.items()})
        budget = budget or stated
        return shape, budget if shape.has_cis else budget.by_query_only()

    def check(self, wanted: dict[str, Tensor]) -> None:
        """Raises unless the tensors on disk are exactly those `wanted`, which may be on the `meta` device."""
        stored = self._stored
        for name, tensor in stored.items():
            if not isinstance(tensor, Tensor):
                raise CheckpointError(f"{name} in {self.name} is not a tensor")
            if tensor.dtype not in _FLOATS:
                raise CheckpointError(f"quantised weights are not supported ({name} is {tensor.dtype})")
            if name in wanted and tensor.shape != wanted[name].shape:
                raise CheckpointError(f"{name} has shape {list(tensor.shape)}, not {list(wanted[name].shape)}")
            if name not in wanted and not name.endswith((*FORECAST_NAMES, "rotary_emb.inv_freq", "lm_head.weight")):
                raise CheckpointError(f"{self.name} has the tensor {name}, which nosa-tune does not compute with")
        missing = [] if self.is_preset else [name for name in wanted if name not in stored]
        if missing and all(name.endswith(FORECAST_NAMES) for name in missing):
            raise CheckpointError(
                f"sparda needs forecast projections, but {missing[0]} is missing; pass an indexer file"
            )
        if missing:
            raise CheckpointError(f"{self.name} lacks the tensor {missing[0]}")

    def fill(self, targets: dict[str, Tensor]) -> None:
        """Copies the checked tensors in, one at a time."""
        pairs = [(target, self._stored[name]) for name, target in targets.items() if name in self._stored]
        console = Console(stderr=True)
        for target, stored in track(pairs, "Loading", console=console, transient=True, disable=not console.is_terminal):
            target.copy_(stored)

    @cached_property
    def _stored(self) -> dict[str, Tensor]:
        return ({} if self.is_preset else self._tensors) | self._indexer[0]

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        if self._folder:
            return read_weights(self._folder)
        with self._asking_the_hub():
            for name in WEIGHT_FILES:  # a second form is fetched only if there is no first
                whole_or_sharded = name.replace(".", "*.")
                folder = Path(
                    huggingface_hub.snapshot_download(
                        self.name, allow_patterns=[whole_or_sharded, f"{name}.index.json"]
                    )
                )
                if any(folder.glob(whole_or_sharded)):
                    break
        return read_weights(folder)

    @cached_property
    def _folder(self) -> Path | None:
        """None for a hub id."""
        if (local := Path(self.name).expanduser()).is_dir():
            return local
        if local.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.name):
            raise CheckpointError(f"{self.name!r} is not a folder, a hub id or a preset ({', '.join(PRESETS)})")
        return None

    @contextmanager
    def _asking_the_hub(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client raises its HTTP library's errors too, which vary by version
            cause = str(error).strip().partition("\n")[0]
            raise CheckpointError(f"{self.name!r} is not a folder, and the hub did not give it: {cause}") from error

    @cached_property
    def _indexer(self) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
        return ({}, None) if self.indexer is None else read_indexer(Path(self.indexer).expanduser())
