"""`attn_implementation="nosa_tune"`: sparse attention inside any causal model of transformers."""

import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nosa_tune.checkpoint.architecture import HEAD_DIMS
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.runtime.memory import computing_on
from nosa_tune.runtime.options import parse_budget
from nosa_tune.runtime.paged import PagedKeys

NAME = "nosa_tune"
# Our masks are [batch, 1, 1, tokens so far] on the host, with 0 at padding. Their types tell them from any other.
CAUSAL, OTHER = torch.int8, torch.int16
_REFUSED = {
    "sliding_window": "a sliding window",
    "softcap": "a soft cap on the logits",
    "s_aux": "attention sinks",
    "position_bias": "a position bias",
    "head_mask": "a head mask",
    "cu_seq_lens_q": "packed sequences",
}


def register_transformers(*, budget: Budget | str | None = None) -> None:
    """Makes `attn_implementation="nosa_tune"` known to transformers. Every free pick is by query score."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise InputError("transformers is not installed: pip install 'nosa-tune[transformers]'") from error
    in_force = (parse_budget(budget) or Budget.RELEASE).by_query_only()
    AttentionInterface.register(NAME, torch.compiler.disable(partial(_attend, in_force)))
    AttentionMaskInterface.register(NAME, torch.compiler.disable(_mask))


def _mask(batch_size: int, mask_function: Any, attention_mask: Tensor | None = None, **sizes: Any) -> Tensor:
    """A model may ask for masks that none of its layers use, so only attention refuses one."""
    from transformers.masking_utils import causal_mask_function

    if mask_function is not causal_mask_function or sizes.get("kv_offset"):
        return torch.zeros(batch_size, 1, 1, 1, dtype=OTHER)
    tokens = int(sizes["q_offset"] + sizes["q_length"] if "q_length" in sizes else sizes["cache_position"][-1] + 1)
    real = torch.ones(batch_size, tokens) if attention_mask is None else attention_mask[:, :tokens].cpu()
    return F.pad(real.to(CAUSAL), (0, tokens - real.shape[1]))[:, None, None]


@dataclass
class _Paged:
    """Our copy of one layer of a cache, as it was after the latest call."""

    keys: PagedKeys
    real: np.ndarray  # [batch, tokens]
    source: weakref.ref[Tensor]  # the cache's own keys, which it replaces when it is reordered or cropped


class _Watcher:
    """Sees an attention module's cache before the module adds to it. Our copy lasts as long as that cache does."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.copies = weakref.WeakKeyDictionary[Any, _Paged]()
        self.layer: Any = lambda: None
        module.register_forward_pre_hook(torch.compiler.disable(self._note), with_kwargs=True)

    def _note(self, module: torch.nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
        caches = (value for value in (*arguments, *keywords.values()) if hasattr(value, "get_seq_length"))
        layers, index = getattr(next(caches, None), "layers", ()), getattr(module, "layer_idx", None)
        layer = layers[index] if index is not None and index < len(layers) else None
        self.layer = (lambda: None) if layer is None else weakref.ref(layer)
        if layer is not None and layer in self.copies and self.copies[layer].source() is not layer.keys:
            del self.copies[layer]


_watchers = weakref.WeakKeyDictionary[torch.nn.Module, _Watcher]()


def _attend(
    budget: Budget, module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None,
    scaling: float | None = None, dropout: float = 0.0, **options: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """q, k and v are [batch, heads, length, head_dim], and the result [batch, length, heads, head_dim]."""
    _refuse_unsupported(module, q, k, v, attention_mask, dropout, options)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    real = np.ones(k.shape[:2], bool) if attention_mask is None else attention_mask[:, 0, 0].cpu().numpy() != 0
    first_query = real.shape[1] - q.shape[1]
    watcher = _watchers.get(module) or _watchers.setdefault(module, _Watcher(module))
    layer = watcher.layer()
    paged = None if layer is None else watcher.copies.pop(layer, None)
    continues = paged is not None and np.array_equal(paged.real, real[:, :first_query])
    keys, first_key = (paged.keys, first_query) if paged and continues else (PagedKeys(len(q), k), 0)

    with computing_on(q.device):
        new, asked = real[:, first_key:], real[:, first_query:]
        k, v = (_packed(x[:, first_key : real.shape[1]], new) for x in (k, v))
        keys.append(k, v, None, new.sum(1).tolist())
        out = keys.attend(_packed(q, asked), asked.sum(1).tolist(), budget, scaling)
        if not asked.all():
            out = q.new_zeros(q.shape).index_put_(tuple(map(torch.from_numpy, asked.nonzero())), out)
    if layer is not None and first_query:  # a prefill keeps no copy, in case no step follows
        watcher.copies[layer] = _Paged(keys, real, weakref.ref(layer.keys))
    return out.view(q.shape), None


def _packed(x: Tensor, real: np.ndarray) -> Tensor:
    return x.flatten(0, 1) if real.all() else x[tuple(map(torch.from_numpy, real.nonzero()))]


def _refuse_unsupported(
    module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, options: Any
) -> None:
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    faults = {feature: options.get(name) is not None for name, feature in _REFUSED.items()} | {
        "attention that is not causal": not causal,
        "a sliding window, packed sequences or a custom mask": mask is not None and mask.dtype != CAUSAL,
        "dropout": bool(dropout),
        "attention weights as an output": bool(options.get("output_attentions")),
        "gradients; use torch.no_grad()": torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)),
        f"heads of {k.shape[3]} and {v.shape[3]} channels": k.shape != v.shape or k.shape[3] not in HEAD_DIMS,
        "q, k and v of different types": not q.dtype == k.dtype == v.dtype,
    }
    for feature, present in faults.items():
        if present:
            raise InputError(f'attn_implementation="{NAME}" does not compute {feature}')
