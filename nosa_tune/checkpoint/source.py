"""What a model's name stands for: a preset, a local folder or a hub id."""

import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from nosa_tune.checkpoint.architecture import Architecture, stated_budget, stated_rule
from nosa_tune.checkpoint.files import FORECAST_NAMES, read_json, read_weights
from nosa_tune.checkpoint.hub import HubRepo
from nosa_tune.checkpoint.indexer import Indexer
from nosa_tune.checkpoint.quantised import StoredTensor, with_scales
from nosa_tune.errors import CheckpointError, InputError
from nosa_tune.kernel_templates.cache.view import WIDE_HEAD
from nosa_tune.kernel_templates.linear.scaled import Scaled, values_of
from nosa_tune.kernel_templates.selection.budget import Budget

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.json"))}
RANDOM_NOTE = "random weights: the logits mean nothing"
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    name: str
    indexer: PathLike | None = None
    rope_theta: float | None = None
    revision: str | None = None
    quantization: str = ""
    attention_bits: int = 16

    def __post_init__(self) -> None:
        if self.rope_theta is not None and not (
            isinstance(self.rope_theta, Real) and float(self.rope_theta) > 1
        ):
            raise InputError(f"rope_theta must be above 1, not {self.rope_theta}")
        if type(self.attention_bits) is not int or self.attention_bits not in (8, 16):
            raise InputError(f"attention_bits must be 8 or 16, not {self.attention_bits!r}")
        if self.revision is not None and self.is_preset:
            raise InputError(f"revision is for a hub id, but {self.name} is a preset")

    @cached_property
    def is_preset(self) -> bool:
        """A folder of the same name wins, or a clone of NOSA-8B would get random weights."""
        return self.name.lower() in PRESETS and not Path(self.name, "config.json").exists()

    @cached_property
    def config(self) -> dict[str, Any]:
        path = PRESETS[self.name.lower()] if self.is_preset else self.file("config.json")
        if path is None:
            raise CheckpointError(f"{Path(self.name, 'config.json')} is missing")
        config = read_json(path)
        if self.is_preset and "like" in config:
            return read_json(PRESETS[config["like"]]) | config
        return config

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        path = self.file("generation_config.json")
        return read_json(path) if path else {}

    def stop_ids(self) -> list[int]:
        """Lists the tokens that end a generated sequence."""
        ids = self.generation_config.get("eos_token_id")
        if ids is None:
            ids = self.config.get("eos_token_id")
        if ids is None:
            return []
        return ids if isinstance(ids, list) else [ids]

    def own_method(self, shape: Architecture, *, has_budget: bool) -> str:
        """Names what the checkpoint's own code computes, unless the user has given a budget."""
        configured = any(
            found is not None
            for found in (self.config.get("sparse_config"), self._indexer.sparse_config)
        )
        return "sparse" if has_budget or shape.has_cis or configured else "dense"

    def file(self, name: str) -> Path | None:
        """Finds one of the checkpoint's files, or returns None."""
        if self.is_preset:
            return None
        if isinstance(self._place, HubRepo):
            return self._place.file(name)
        return self._place / name if os.path.lexists(self._place / name) else None

    def describe(self, budget: Budget | None, *, open_weights: bool) -> tuple[Architecture, Budget]:
        """Works out the shape and the budget in force.

        With `open_weights`, the checkpoint's tensors have a say too.
        """
        shape = Architecture.from_config(self.config, self.rope_theta and float(self.rope_theta))
        names = list(self._indexer.projections)
        if open_weights and not self.is_preset:
            names += self._tensors
        if self.quantization and (shape.hidden % 16 or shape.mlp % 16):
            raise CheckpointError(
                "in FP8, hidden_size and intermediate_size must be multiples of 16"
            )
        if self.attention_bits == 8 and shape.head_dim == WIDE_HEAD:
            raise CheckpointError(f"8-bit attention does not take heads of {WIDE_HEAD} channels")
        shape = replace(
            shape,
            quantization=self.quantization,
            attention_bits=self.attention_bits,
            has_cis=shape.has_cis or any(name.endswith("self_attn.A") for name in names),
        )
        if self.is_preset and "query_noise" in self.config:
            shape = replace(shape, qkv_bias=True, query_noise=self.config["query_noise"])
        if shape.tied and open_weights and not self.is_preset and self._has_own_head:
            shape = replace(shape, tied=False)
        # SparDA's projections imply an empty sparse_config, which stands for the paper's budget.
        has_projections = any(name.endswith(FORECAST_NAMES) for name in names)
        implied: Any = {} if has_projections else None
        sparse_configs = [implied, self.config.get("sparse_config"), self._indexer.sparse_config]
        stated = stated_budget(self.config, sparse_configs, has_cis=shape.has_cis)
        shape = replace(shape, **stated_rule(self.config, sparse_configs, has_cis=shape.has_cis))
        budget = budget or stated
        return shape, budget if shape.has_cis else budget.by_query_only()

    def check(self, wanted: dict[str, Tensor | Scaled]) -> None:
        """Raises unless the stored tensors are exactly those `wanted`, which may be `meta`."""
        stored = self._stored
        for name, tensor in stored.items():
            if not all(isinstance(part, Tensor) for part in tensor if part is not None):
                raise CheckpointError(f"{name} in {self.name} is not a tensor")
            fault = tensor.fault()
            if fault:
                raise CheckpointError(f"{name} {fault}")
            if name in wanted:
                found_shape = list(tensor.values.shape)
                wanted_shape = list(values_of(wanted[name]).shape)
                if found_shape != wanted_shape:
                    raise CheckpointError(f"{name} has shape {found_shape}, not {wanted_shape}")
            elif not name.endswith((*FORECAST_NAMES, "rotary_emb.inv_freq", HEAD)):
                raise CheckpointError(
                    f"{self.name} has the tensor {name}, which nosa-tune does not compute with"
                )
        missing = [] if self.is_preset else [name for name in wanted if name not in stored]
        if missing and all(name.endswith(FORECAST_NAMES) for name in missing):
            raise CheckpointError(
                f"sparda needs forecast projections, but {missing[0]} is missing; "
                "`nosa-tune fit` writes a file to pass as the indexer"
            )
        if missing:
            raise CheckpointError(f"{self.name} lacks the tensor {missing[0]}")

    def check_indexer(self, sketch: Tensor) -> None:
        """Raises if the indexer was fitted to other weights than those with this sketch."""
        if not self._indexer.suits(sketch):
            raise CheckpointError(
                f"{self.indexer} was fitted to other weights than {self.name}'s; "
                "make a new one with `nosa-tune fit`"
            )

    def fill(self, targets: dict[str, Tensor | Scaled]) -> None:
        """Copies the checked tensors in, and quantises those whose targets are in FP8."""
        pairs = [
            (target, self._stored[name]) for name, target in targets.items() if name in self._stored
        ]
        console = Console(stderr=True)
        for target, stored in (
            track(pairs, "Loading", console=console, transient=True)
            if console.is_terminal
            else pairs
        ):
            stored.copy_to(target)

    @cached_property
    def _stored(self) -> dict[str, StoredTensor]:
        return with_scales(({} if self.is_preset else self._tensors) | self._indexer.projections)

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        tensors = read_weights(self.name, self.file)
        # A file may keep either of the two.
        if HEAD in tensors and Architecture.from_config(self.config).tied:
            tensors.setdefault(EMBEDDING, tensors[HEAD])
        return tensors

    @cached_property
    def _has_own_head(self) -> bool:
        """Whether the files have a head of its own. It is then used, as in transformers."""
        head = self._tensors.get(HEAD)
        embedding = self._tensors.get(EMBEDDING)
        return (
            isinstance(head, Tensor)
            and isinstance(embedding, Tensor)
            and not torch.equal(head, embedding)
        )

    @cached_property
    def _place(self) -> Path | HubRepo:
        # Unlike pathlib's, these functions raise nothing for a name that is no valid path.
        local = os.path.expanduser(self.name)  # noqa: PTH111
        if os.path.isdir(local):  # noqa: PTH112
            if self.revision is not None:
                raise InputError(f"revision is for a hub id, but {self.name} is a folder")
            return Path(local)
        if os.path.lexists(local) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.name):
            raise CheckpointError(
                f"{self.name!r} is not a folder, a hub id or a preset ({', '.join(PRESETS)})"
            )
        return HubRepo(self.name, self.revision)

    @cached_property
    def _indexer(self) -> Indexer:
        if self.indexer is None:
            return Indexer({})
        return Indexer.read(Path(os.path.expanduser(self.indexer)))  # noqa: PTH111
