"""Our paged copies of the layers of transformers' caches.

Checksums tell whether a copy still matches its layer.
"""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nosa_tune.api.paged import PagedKeys


class Checksums(NamedTuple):
    """Sums over the 8-byte words of a layer's K or V.

    A program may edit a cache in place, which nothing else would show.
    """

    by_token: Tensor  # [batch, heads, tokens]
    by_channel: Tensor  # [batch, heads, words]

    @classmethod
    def of(cls, x: Tensor) -> "Checksums":
        """Sums `x`, which is [batch, heads, tokens, head_dim]."""
        words = (x if x.stride(3) == 1 else x.contiguous()).view(torch.int64)
        return cls(words.sum(3), words.sum(2))

    def without(self, latest: "Checksums") -> "Checksums":
        """Returns the checksums as they were before the `latest` tokens came."""
        earlier_tokens = self.by_token.shape[2] - latest.by_token.shape[2]
        return Checksums(self.by_token[..., :earlier_tokens], self.by_channel - latest.by_channel)

    def equals(self, other: "Checksums") -> bool:
        return all(
            ours.device == theirs.device and ours.equal(theirs)
            for ours, theirs in zip(self, other, strict=True)
        )


@dataclass
class Copy:
    """One layer of a cache, as it was after the latest call."""

    keys: PagedKeys
    dtype: torch.dtype
    real: np.ndarray  # [batch, tokens]: those that are not padding
    checksums: list[Checksums]  # of K and of V

    def is_same_as(self, dtype: torch.dtype, real: np.ndarray, checksums: list[Checksums]) -> bool:
        if dtype != self.dtype or not np.array_equal(real, self.real):
            return False
        return all(
            ours.equals(theirs) for ours, theirs in zip(self.checksums, checksums, strict=True)
        )


class Watcher:
    """What we know of one attention module. A copy lasts as long as its cache does."""

    def __init__(self) -> None:
        self.copies = weakref.WeakKeyDictionary[Any, Copy]()
        self.layer: Any = lambda: None  # a weak reference to its layer of the current call's cache
        # Whether, in its latest call, later tokens had a say in what earlier ones saw.
        self.looked_ahead = False


WATCHERS = weakref.WeakKeyDictionary[torch.nn.Module, Watcher]()


def watcher_of(module: torch.nn.Module) -> Watcher:
    if module not in WATCHERS:
        WATCHERS[module] = Watcher()
        if _note_layer not in module._forward_pre_hooks.values():  # noqa: SLF001 (a copy of a model has it already)
            module.register_forward_pre_hook(_note_layer, with_kwargs=True)
    return WATCHERS[module]


@torch.compiler.disable
def _note_layer(module: torch.nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
    """Notes which cache layer the module is about to use.

    This is a plain function, so that a model that has the hook can be pickled.
    """
    caches = (
        value for value in (*arguments, *keywords.values()) if hasattr(value, "get_seq_length")
    )
    layers: Any = getattr(next(caches, None), "layers", ())
    index = getattr(module, "layer_idx", None)
    watcher = watcher_of(module)
    if index is not None and index < len(layers):
        watcher.layer = weakref.ref(layers[index])
    else:
        watcher.layer = lambda: None
