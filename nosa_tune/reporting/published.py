"""The published table: SparDA (arXiv 2606.04511), NOSA-8B on an H100 at batch 4 with the paper's budget."""

from collections.abc import Sequence

import torch

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.dispatch.schedule import MethodName
from nosa_tune.kernel_templates.budget import Budget
from nosa_tune.kernel_templates.layout import BLOCK_TOKENS, STRIDE_TOKENS
from nosa_tune.runtime.options import listed, parse_method

Row = tuple[MethodName, bool]  # with offload or not

BATCH = 4
LENGTHS = (32768, 65536, 98304, 131072)
TOKENS_PER_SECOND: dict[Row, tuple[float, ...]] = {
    ("dense", False): (20438.9, 13701.0, 10244.1, 8118.0),
    ("sparse", False): (12896.5, 11418.0, 10514.7, 9832.5),
    ("sparse", True): (12778.3, 11359.2, 10448.5, 9805.2),
    ("infinigen", True): (12838.5, 11372.4, 10501.6, 9749.3),
    ("sparda", True): (13456.0, 12386.1, 11807.3, 11332.7),
}
DECODE_TOKENS_PER_SECOND: dict[Row, float] = dict(zip(TOKENS_PER_SECOND, (108, 179, 173, 78, 219), strict=True))  # 128K
H100_FLOPS = 685e12  # what cuBLAS sustains on NOSA-8B's products in bfloat16, at the card's power limit


def default_lengths(device: torch.device) -> list[int]:
    return list(LENGTHS) if device.type == "cuda" else [512]


def table_rows(methods: Sequence[str] | None, offload: bool | None) -> list[Row]:
    """Every method by default, each with or without offload as the table has it unless `offload` says."""
    chosen = [method for method, _ in TOKENS_PER_SECOND] if methods is None else map(parse_method, listed(methods))
    rows = [(method, offloaded) for wanted in chosen for method, offloaded in TOKENS_PER_SECOND if method == wanted]
    return list(dict.fromkeys((method, offloaded if offload is None else offload) for method, offloaded in rows))


def published(row: Row, seqlen: int) -> float | None:
    return dict(zip(LENGTHS, TOKENS_PER_SECOND.get(row, ()), strict=False)).get(seqlen)


def flops_per_token(shape: Architecture, method: MethodName, budget: Budget, seqlen: int) -> dict[str, float]:
    """The products of all layers, by stage, with one scoring pass. At `H100_FLOPS` they give the floor."""
    q_width, kv_width = shape.q_heads * shape.head_dim, shape.kv_heads * shape.head_dim
    covered = seqlen if method == "dense" else min(seqlen, budget.total * BLOCK_TOKENS)
    keys, tail = covered - covered**2 / (2 * seqlen), budget.tail * BLOCK_TOKENS * (1 - covered / seqlen)
    windows = (seqlen**2 - covered**2) / (2 * seqlen) / STRIDE_TOKENS
    multiplies = {
        "gate_up": 2 * shape.hidden * shape.mlp,
        "other products": shape.hidden * (2 * q_width + (3 if method == "sparda" else 2) * kv_width + shape.mlp),
        "core": 2 * (keys - tail) * q_width,
        "tail": 2 * tail * q_width,
        "scoring": windows * (kv_width if method == "sparda" else q_width),
    }
    return {stage: 2 * shape.layers * count for stage, count in multiplies.items()}
