"""`attn_implementation="nosa_tune"`: sparse attention inside any causal model of transformers."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
import wrapt
from torch import Tensor
from torch.utils._pytree import tree_leaves

from nosa_tune.api.options import parse_budget
from nosa_tune.api.paged import PagedKeys
from nosa_tune.attention.backend import Backend
from nosa_tune.engine.methods import parse_attention
from nosa_tune.errors import InputError
from nosa_tune.integrations.cache_copies import WATCHERS, Checksums, Copy, watcher_of
from nosa_tune.kernel_templates.cache.view import HEAD_DIMS
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.utils.gpu import computing_on

NAME = "nosa_tune"
# Tensors that models hand on to attention, which does not use them. Any other may be a family's own
# picks or bias.
_HARMLESS = {
    "position_ids",
    "cache_position",
    "token_type_ids",
    "input_ids",
    "num_items_in_batch",
    "logits_to_keep",
    "labels",
    "shift_labels",
}
_REFUSED = {
    "softcap": "a soft cap on the logits",
    "s_aux": "attention sinks",
    "position_bias": "a position bias",
    "head_mask": "a head mask",
    "cu_seq_lens_q": "packed sequences",
}


def register_transformers(
    *, method: str | None = None, budget: Budget | str | None = None, threshold: float | None = None
) -> None:
    """Makes `attn_implementation="nosa_tune"` known to transformers.

    The method is as in `load`, but for "sparda" and "infinigen". By default it is "sparse", with
    every free pick by query score, or "adaptive" if there is a threshold.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    backend = parse_attention(method, threshold)
    in_force = (parse_budget(budget) or Budget.RELEASE).by_query_only()
    attend = partial(_attend, backend, in_force)
    AttentionInterface.register(NAME, torch.compiler.disable(attend))
    AttentionMaskInterface.register(NAME, torch.compiler.disable(_mask))
    _check_models_that_choose_it()


def _refusal(feature: str) -> InputError:
    return InputError(f'attn_implementation="{NAME}" does not compute {feature}')


@cache
def _check_models_that_choose_it() -> None:
    """Makes transformers refuse our attention for a model that would never call it.

    By itself, it lets any model load with any registered attention.
    """
    from transformers import PreTrainedModel

    def checked(choose: Callable[..., str], model: Any, arguments: Any, keywords: Any) -> str:
        chosen = choose(*arguments, **keywords)
        if chosen != NAME:
            return chosen
        if _attends_by_itself(model):
            raise _refusal(
                f"{model.config.model_type} ({type(model).__name__}), "
                "which has attention of its own"
            )
        if _refuse_a_loss_that_peeks not in model._forward_hooks.values():  # noqa: SLF001
            model.register_forward_hook(_refuse_a_loss_that_peeks, with_kwargs=True)
        return chosen

    wrapt.wrap_function_wrapper(PreTrainedModel, "get_correct_attn_implementation", checked)


def _refuse_a_loss_that_peeks(
    model: Any, arguments: Any, keywords: dict[str, Any], output: Any
) -> None:
    has_loss = keywords.get("labels") is not None or getattr(output, "loss", None) is not None
    if not has_loss or model.config._attn_implementation != NAME:  # noqa: SLF001
        return
    if any(WATCHERS[module].looked_ahead for module in model.modules() if module in WATCHERS):
        raise _refusal(
            "a loss under adaptive, where a token's logits depend on later tokens. "
            "Use `Model.score`."
        )


def _attends_by_itself(model: Any) -> bool:
    """Whether the model ignores registered attentions, or picks a class from its own table."""
    if not model._can_set_attn_implementation():  # noqa: SLF001
        return True
    module_globals = vars(sys.modules[type(model).__module__])
    tables = [value for name, value in module_globals.items() if name.endswith("_CLASSES")]
    return any("eager" in table for table in tables)


class _Mask(Tensor):
    """A mask that says which tokens are padding, and no more.

    A model that computed with it would see the future, so any arithmetic on it is refused.
    """

    # [batch, tokens so far], or None if the mask is not plainly causal
    real_tokens: np.ndarray | None
    family: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("to", "contiguous") and isinstance(args[0], cls):
            return args[0]
        if func.__name__ in ("__get__", "size", "dim", "__len__", "__hash__", "__repr__"):
            with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
                return func(*args, **(kwargs or {}))
        masks = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        raise _refusal(f"{masks[0].family}, which has a mask or attention of its own")


def _mask(
    batch_size: int, mask_function: Any, attention_mask: Tensor | None = None, **sizes: Any
) -> Tensor:
    """Makes the mask that `_attend` receives.

    A model may ask for masks that none of its layers use, so only attention refuses one.
    """
    from transformers.masking_utils import causal_mask_function

    if "q_length" in sizes:
        tokens = int(sizes["q_offset"] + sizes["q_length"])
    else:
        tokens = int(sizes["cache_position"][-1] + 1)
    mask = torch.empty(batch_size, 1, 1, 0).as_subclass(_Mask)
    mask.real_tokens = None
    mask.family = getattr(sizes.get("config"), "model_type", "this model")
    causal = mask_function is causal_mask_function or _has_not_slid(
        mask_function, batch_size, tokens, sizes
    )
    if causal and not sizes.get("kv_offset"):
        real = (
            np.ones((batch_size, tokens))
            if attention_mask is None
            else attention_mask[:, :tokens].cpu().numpy()
        )
        mask.real_tokens = np.pad(real != 0, ((0, 0), (0, tokens - real.shape[1])))
    return mask


def _has_not_slid(sees: Any, batch_size: int, tokens: int, sizes: Any) -> bool:
    """Whether the mask is a causal window's that still covers all tokens.

    A model's own additions set `use_vmap`.
    """
    if sizes.get("use_vmap") or tokens > (sizes.get("local_size") or 0):
        return False
    sequence = torch.arange(batch_size, device=sizes.get("device"))[:, None]
    query = torch.arange(tokens, device=sequence.device)[None]
    head = torch.zeros_like(sequence[:1])
    sees_first_token = sees(sequence, head, query, torch.zeros_like(query))
    sees_next_token = sees(sequence, head, query[:, :-1], query[:, 1:])
    return bool(sees_first_token.all() & ~sees_next_token.any())


def _attend(
    backend: Backend,
    budget: Budget,
    module: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attends as transformers expects.

    q, k and v are [batch, heads, length, head_dim]. The result is [batch, length, heads, head_dim].
    """
    _refuse_unsupported(module, q, k, v, mask=attention_mask, dropout=dropout, options=options)
    dtype = _computed_in(q, k, v)
    # [batch, tokens]: those that are not padding.
    if attention_mask is None:
        real = np.ones((len(k), k.shape[2]), bool)
    else:
        real = cast(Any, attention_mask).real_tokens
    tokens = real.shape[1]
    first_query = tokens - q.shape[2]

    # A copy stands for the cache's own K and V. A module may pass others, or call more than once
    # with parts of them.
    watcher = watcher_of(module)
    layer = watcher.layer()
    is_cached = layer is not None and all(map(_is_all_of, (k, v), _keys_and_values(layer)))
    copy = watcher.copies.pop(layer, None) if is_cached else None
    keeps_copy = is_cached and first_query > 0  # a prefill keeps none, in case no step follows
    if not keeps_copy:
        copy = None
    checksums = [Checksums.of(x[:, :, :tokens]) for x in (k, v)] if keeps_copy else []
    if copy is not None:
        latest = [Checksums.of(x[:, :, first_query:tokens]) for x in (k, v)]
        earlier = list(map(Checksums.without, checksums, latest))
        if not copy.is_same_as(dtype, real[:, :first_query], earlier):
            copy = None
    if copy is not None:
        keys = copy.keys
        first_key = first_query
    else:
        keys = PagedKeys(len(q), k.new_empty(k.shape[1], k.shape[3], dtype=dtype), backend)
        first_key = 0

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    real_keys = real[:, first_key:]
    real_queries = real[:, first_query:]
    counts = real_queries.sum(1).tolist()
    with computing_on(q.device):
        k, v = (_packed(x[:, first_key:tokens], real_keys).to(dtype) for x in (k, v))
        keys.append(k, v, None, real_keys.sum(1).tolist())
        out = keys.attend(_packed(q, real_queries).to(dtype), counts, budget, scaling)
        if not real_queries.all():
            out = out.new_zeros(q.shape).index_put_(_indices_of(real_queries), out)
    watcher.looked_ahead = backend.looks_ahead(keys.last_tokens(counts))
    if keeps_copy:
        watcher.copies[layer] = Copy(keys, dtype, real, checksums)
    return out.view(q.shape), None


def _computed_in(q: Tensor, k: Tensor, v: Tensor) -> torch.dtype:
    """Returns the type to compute in. As in SDPA, autocast decides."""
    if torch.is_autocast_enabled(q.device.type):
        return torch.get_autocast_dtype(q.device.type)
    if not q.dtype == k.dtype == v.dtype:
        raise _refusal("q, k and v of different types")
    return q.dtype


def _keys_and_values(layer: Any) -> list[Tensor | None]:
    return [getattr(layer, name, None) for name in ("keys", "values")]


def _is_all_of(given: Tensor, held: Tensor | None) -> bool:
    return held is not None and held.ndim == 4 and given.is_set_to(held)


def _indices_of(real: np.ndarray) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, real.nonzero()))


def _packed(x: Tensor, real: np.ndarray) -> Tensor:
    """Turns [batch, length, ...] into [tokens, ...], without the padding."""
    return x.flatten(0, 1) if real.all() else x[_indices_of(real)]


def _refuse_unsupported(
    module: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    options: Any,
) -> None:
    causal = options.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    real = getattr(mask, "real_tokens", None)
    tokens = k.shape[2] if real is None else real.shape[1]
    for name, feature in _REFUSED.items():
        if options.get(name) is not None:
            raise _refusal(feature)
    for name, value in options.items():
        if isinstance(value, Tensor) and name not in _HARMLESS:
            raise _refusal(f"attention with {name}")

    has_custom_mask = mask is not None and real is None
    needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    has_other_heads = k.shape != v.shape or k.shape[3] not in HEAD_DIMS
    faults = {
        "attention that is not causal": not causal,
        "a sliding window, packed sequences or a custom mask": has_custom_mask,
        "a sliding window": tokens > (options.get("sliding_window") or tokens),
        "attention to other tokens than the model's own": not q.shape[2] <= tokens <= k.shape[2],
        "dropout": bool(dropout),
        "attention weights as an output": bool(options.get("output_attentions")),
        "gradients; use torch.no_grad()": needs_gradients,
        f"heads of {k.shape[3]} and {v.shape[3]} channels": has_other_heads,
    }
    for feature, present in faults.items():
        if present:
            raise _refusal(feature)
