"""`nosa_tune.sparse_attention`: the tuned operator alone, as a `torch.library` custom op."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nosa_tune.api.paged import PagedKeys
from nosa_tune.errors import InputError
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.utils.arguments import to_python
from nosa_tune.utils.gpu import computing_on


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cis: Tensor | None = None,
    *,
    budget: Budget | str = Budget.RELEASE,
    scale: float | None = None,
    cu_seqlens_q: Tensor | Sequence[int] | None = None,
    cu_seqlens_k: Tensor | Sequence[int] | None = None,
) -> Tensor:
    """NOSA's causal sparse attention. Returns a tensor shaped like q.

    q is [batch, queries, q_heads, head_dim]; k and v are [batch, keys, kv_heads, head_dim], after
    RoPE; cis is [batch, keys, kv_heads]. The queries are each sequence's last. With `cu_seqlens_q`
    and `cu_seqlens_k` the inputs are packed and have no batch dimension. With no cis, every free
    pick is by query score. There is no backward pass.
    """
    if not all(isinstance(x, Tensor) for x in (q, k, v, q if cis is None else cis)):
        raise InputError("q, k, v and any cis must be tensors")
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, cis)):
        raise InputError(
            "sparse_attention has no backward pass; detach its inputs or use torch.no_grad()"
        )
    budget = budget if isinstance(budget, Budget) else Budget.parse(str(budget))
    scale = to_python(scale)
    if scale is not None and not (isinstance(scale, int | float) and 0 < scale < math.inf):
        raise InputError(f"scale must be positive, not {scale}")
    sizes = [budget.total, budget.select, budget.local, budget.init]
    try:
        query_edges = None if cu_seqlens_q is None else torch.as_tensor(cu_seqlens_q)
        key_edges = None if cu_seqlens_k is None else torch.as_tensor(cu_seqlens_k)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"cu_seqlens must be integers: {error}") from None
    return _sparse_attention(
        q, k, v, cis, sizes, scale, cu_seqlens_q=query_edges, cu_seqlens_k=key_edges
    )


@torch.library.custom_op("nosa_tune::sparse_attention", mutates_args=())
def _sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cis: Tensor | None,
    sizes: list[int],
    scale: float | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
) -> Tensor:
    queries, keys = _lengths(q, k, v, cis, cu_seqlens_q, cu_seqlens_k)
    if not q.numel():
        return q.new_empty(q.shape)
    budget = Budget(total=sizes[0], select=sizes[1], local=sizes[2], init=sizes[3])
    if cis is None:
        budget = budget.by_query_only()
    with computing_on(q.device):
        paged = PagedKeys(len(keys), k)
        paged.append(
            k.flatten(0, -3), v.flatten(0, -3), None if cis is None else cis.flatten(0, -2), keys
        )
        return paged.attend(q.flatten(0, -3), queries, budget, scale).view(q.shape)


@_sparse_attention.register_fake
def _shape_of_result(q: Tensor, *others: object) -> Tensor:
    return q.new_empty(q.shape)


def _lengths(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cis: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
) -> tuple[list[int], list[int]]:
    """Checks that the arguments agree, and counts each sequence's queries and keys."""
    if (cu_seqlens_q is None) != (cu_seqlens_k is None):
        raise InputError("cu_seqlens_q and cu_seqlens_k go together")
    rank = 4 if cu_seqlens_q is None else 3
    ranks_agree = q.ndim == k.ndim == rank
    if (
        not ranks_agree
        or k.shape != v.shape
        or q.shape[:-3] != k.shape[:-3]
        or q.shape[-1] != k.shape[-1]
    ):
        layout = "[batch, length, heads, head_dim]" if rank == 4 else "[tokens, heads, head_dim]"
        raise InputError(
            f"q, k and v must be {layout}, but are {list(q.shape)}, "
            f"{list(k.shape)} and {list(v.shape)}"
        )
    if cis is not None and cis.shape != k.shape[:-1]:
        raise InputError(f"cis must have shape {list(k.shape[:-1])}, not {list(cis.shape)}")
    if q.shape[-1] not in (64, 128) or not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        raise InputError(
            "head_dim must be 64 or 128, and the query heads a multiple of the KV heads"
        )
    dtypes = {q.dtype, k.dtype, v.dtype}
    devices = {tensor.device for tensor in (q, k, v, cis) if tensor is not None}
    if len(dtypes) > 1 or len(devices) > 1:
        raise InputError("q, k and v must share a dtype, and with cis a device")

    def split(tensor: Tensor, edges: Tensor | None) -> list[int]:
        if edges is None:
            return [tensor.shape[1]] * len(tensor)
        edges = edges.cpu()
        is_list = edges.ndim == 1 and not edges.is_floating_point()
        if (
            not is_list
            or edges[:1].tolist() != [0]
            or edges[-1] != len(tensor)
            or (edges.diff() < 0).any()
        ):
            raise InputError(
                f"cu_seqlens must be integers that rise from 0 to the {len(tensor)} packed tokens"
            )
        return edges.diff().tolist()

    queries = split(q, cu_seqlens_q)
    keys = split(k, cu_seqlens_k)
    if len(queries) != len(keys) or any(
        asked > held for asked, held in zip(queries, keys, strict=True)
    ):
        raise InputError("every sequence needs at least as many keys as queries")
    return queries, keys
